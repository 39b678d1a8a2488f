"""A task that the engine has never heard of: two loss terms with different counts, no decoder."""

import json
import sys

import pytest
from support import assert_close_runs, assert_same_run

import seqmill
from seqmill.core import registry

SOURCE = """
import numpy as np
import torch

import seqmill
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.core.examples import Batch
from seqmill.core.examples import Examples
from seqmill.core.task import Setup


class Numbers(Examples):
    sizes = costs = np.ones(40, np.int32)
    digest = "numbers"

    def batch(self, ids, key):
        counts = {"double": len(ids), "odd": int((ids % 2).sum())}
        inputs = {"x": torch.tensor(ids[:, None] / 40).float(), "odd": torch.tensor(ids % 2)}
        return Batch(inputs, counts)


class Doubling(seqmill.Task):
    objective = {"double": 1.0, "odd": 0.5}

    @classmethod
    def setup(cls, recipe, cache, origin):
        return Setup(cls({}, learn_tokenizer([], 260)), recipe, Numbers())

    def validation(self, recipe):
        return Numbers()

    def build_model(self):
        return torch.nn.ModuleDict({"used": torch.nn.Linear(1, 2), "idle": torch.nn.Linear(1, 1)})

    def losses(self, model, inputs):
        double, odd = (model["used"](inputs["x"]) - 2 * inputs["x"]).square().unbind(1)
        return {"double": double.sum(), "odd": (odd * inputs["odd"]).sum()}

    def finalize_metrics(self, means):
        return means | {"loss": means["double"] + 0.5 * means["odd"]}
"""


@pytest.fixture
def outside(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield {
        "task": "my_tasks:Doubling",
        "out": tmp_path / "run",
        "data": {"train": "unused", "valid": "unused"},
        "train": {"steps": 5, "batch_examples": 8},
        "log": {"every": 1, "tensorboard": False},
    }
    sys.modules.pop("my_tasks", None)


def test_it_gets_accumulation_and_exact_resume_for_free(outside, tmp_path):
    whole = seqmill.train(outside, {"out": tmp_path / "whole"})
    while not (run := seqmill.train(outside, {"train.minutes": 1e-9})).finished:
        pass
    assert_same_run(run.path, whole.path)
    split = seqmill.train(outside, {"out": tmp_path / "split", "train.micro_tokens": 1})
    assert_close_runs(split.path, whole.path, 1e-5)


def test_a_stored_model_cannot_make_us_import_its_task(outside):
    run = seqmill.train(outside)
    del sys.modules["my_tasks"]
    assert json.loads((run.path / "model/config.json").read_text())["task"] == "my_tasks:Doubling"
    with pytest.raises(seqmill.InputError, match="needs the task my_tasks:Doubling"):
        seqmill.load(run.path)
    assert "my_tasks" not in sys.modules
    model = seqmill.load(run.path, task="my_tasks:Doubling")
    assert model.evaluate({"data.valid": "unused"}) == run.metrics
    with pytest.raises(seqmill.InputError, match="does not generate"):
        model.generate(["text"])


def test_an_installed_task_is_found_by_its_entry_point(outside, tmp_path):
    package = tmp_path / "my_tasks-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: my_tasks\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[seqmill.tasks]\ndoubling = my_tasks:Doubling\n")
    run = seqmill.train(outside, {"task": "doubling"})
    assert seqmill.load(run.path).evaluate({"data.valid": "unused"}) == run.metrics
    assert registry.task_named_by_file("my_tasks:Doubling", run.path).__name__ == "Doubling"


def test_a_metric_that_the_task_never_gives_is_named(outside, monkeypatch):
    task_type = registry.task_named_by_user(outside["task"])
    monkeypatch.setattr(task_type, "finalize_metrics", seqmill.Task.finalize_metrics)
    with pytest.raises(seqmill.TrainingError, match=r"valid\.metric=loss, but .* only double, odd"):
        seqmill.train(outside)
