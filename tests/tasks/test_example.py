"""examples/classify.py, used as docs/extending.md says."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from groups import launch_quickly
from saving import saved
from support import (
    ONE_UPDATE,
    TOY_RECIPES,
    assert_same_run,
    hub_folder,
    number_pairs,
    words,
)

import seqmill
from seqmill import extending
from seqmill.core.building import build_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def classify(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    bert = seqmill.train(TOY_RECIPES["bert"](tmp_path), {"out": tmp_path / "bert"})
    files = {}
    for split, count in (("train", 60), ("valid", 10)):
        rows = [
            x for pair in number_pairs(count, count) for x in zip(pair, ("en", "de"), strict=True)
        ]
        files[f"data.{split}"] = saved(tmp_path / split, "excel.csv", ["text", "label"], rows)
    own = {"task": "classify:Classify", "model.init": bert.path, "out": tmp_path / "run"}
    return files | own | {"train.steps": 3, "train.batch_examples": 16, "log.every": 1}


def test_it_is_short_and_uses_only_what_is_public():
    lines = (EXAMPLES / "classify.py").read_text().splitlines()
    imports = {line for line in lines if "import" in line.split()}
    assert len(lines) < 100
    assert imports == {"import torch", "import seqmill", "from seqmill import extending as kit"}


def test_it_learns_and_labels_lines(classify):
    run = seqmill.train(classify, {"train.steps": 60, "optim.lr": 0.01, "valid.metric": "accuracy"})
    assert run.metrics["accuracy"] == 1
    model = seqmill.load(run.path, task="classify:Classify")
    assert model.generate(["drei vier fünf", "two three " * 99]) == ["de", "en"]
    again = seqmill.train(classify, {"model.init": run.path, "out": run.path.with_name("again")})
    assert again.metrics["accuracy"] == 1


def test_it_resumes_exactly(classify, tmp_path):
    whole = seqmill.train(classify, {"out": tmp_path / "whole"})
    seqmill.train(classify, ONE_UPDATE)
    assert_same_run(seqmill.train(classify).path, whole.path)


def test_it_is_the_same_run_on_several_processes_and_through_a_kill(classify, cli, monkeypatch):
    monkeypatch.setattr("seqmill.tools.verify.launch", launch_quickly)
    result = cli("verify", *words(classify), "--updates=1")
    assert result.status == 0, result
    passed = [line.split("  ")[0] for line in result.out.splitlines() if line.endswith(" ok")]
    assert {"2 processes, data", "3 processes, data", "killed and resumed"} <= {*passed}


@pytest.mark.parametrize("lengths", [None, [3, 1, 2]])
def test_the_kits_dropout_depends_on_the_key_and_the_example_but_not_on_the_batch(lengths):
    sites = torch.nn.ModuleList([extending.Dropout(0.5), extending.Dropout(0.5)])
    model = build_model(SimpleNamespace(build_model=lambda: sites), seed=0)

    def dropped(site, key, ids):
        keys = extending.dropout_keys(key, np.array(ids), lengths and [lengths[n] for n in ids])
        return model[site](torch.ones(len(keys), 64), keys)

    together = dropped(0, 7, [0, 1, 2])
    assert len(together) == sum(lengths or [3]) == len(together.unique(dim=0))
    assert together.equal(torch.cat([dropped(0, 7, [n]) for n in range(3)]))
    assert not together.equal(dropped(0, 8, [0, 1, 2]))
    assert not together.equal(dropped(1, 7, [0, 1, 2]))
    assert extending.dropout_keys(None, np.arange(3), lengths) is None


def test_it_starts_from_a_hub_model(classify):
    small = {"train.steps": 1, "train.batch_examples": 2, "valid.max_examples": 2}
    init = hub_folder("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert seqmill.train(classify, small | {"model.init": init}).finished
