import io
import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_run, number_pairs

import seqmill

LINES = [source for source, _ in number_pairs(70, 4)]


@pytest.fixture(scope="module")
def model(trained):
    return seqmill.load(trained["out"])


def test_batch_size_and_order_do_not_change_an_nbest_list(model):
    expected = dict(zip(LINES, model.search(LINES, nbest=3, batch_size=1), strict=True))
    shuffled = random.Random(0).sample(LINES, len(LINES))
    for lines, size in ((LINES, 5), (LINES, 64), (shuffled, 64)):
        for line, found in zip(lines, model.search(lines, nbest=3, batch_size=size), strict=True):
            texts, scores = zip(*((x.text, x.score) for x in expected[line]), strict=True)
            assert tuple(item.text for item in found) == texts and len(texts) == 3
            # A score is a difference between logits ten times its size, and has their rounding.
            assert [item.score for item in found] == pytest.approx(scores, rel=1e-4)


def test_blank_lines_stay_blank_and_in_place(model):
    first, second = model.generate(["one two", "six"])
    assert model.generate(["", "one two", " \t", "six", ""]) == ["", first, "", second, ""]
    assert (model.generate([]), model.generate([""])) == ([], [""])


def test_a_huge_line_fails_with_its_number(model, monkeypatch):
    monkeypatch.setattr("seqmill.core.predictor._LINES_PER_BLOCK", 2)
    with pytest.raises(seqmill.InputError, match="line 4: the source has 100,001 tokens"):
        model.generate(["one", "two", "six", "one " * 100_000, "nine"], split=False)


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [("one", {}, "list of lines"), (["a"], {"beam": 0}, "beam"), (["a"], {"nbest": 9}, "nbest")],
)
def test_bad_arguments_are_refused(model, lines, options, message):
    with pytest.raises(seqmill.InputError, match=message):
        model.search(lines, **options)


def test_a_model_folder_stands_alone_and_so_does_a_checkpoint(trained, model, tmp_path):
    copy = shutil.copytree(Path(trained["out"], "model"), tmp_path / "copy")
    assert seqmill.load(copy).search(LINES) == model.search(LINES)
    assert all(seqmill.load(Path(trained["out"], "checkpoints/step-400")).generate(LINES))


def edit(change):
    def apply(folder):
        config = json.loads((folder / "config.json").read_text())
        change(config)
        (folder / "config.json").write_text(json.dumps(config))

    return apply


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "is not a run folder or a model folder"),
        (lambda folder: (folder / "config.json").unlink(), "holds no model"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "holds neither"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "is damaged"),
        (edit(lambda config: config.pop("task")), "describes no model of"),
        (edit(lambda config: config.update(format=99)), "has format 99"),
        (edit(lambda config: config["settings"].pop("smoothing")), "config.json: smoothing"),
        (edit(lambda config: config["settings"]["transformer"].update(ffn=8)), "does not fit"),
        (edit(lambda config: config["settings"]["transformer"].update(vocab_size=9)), "9 pieces"),
    ],
)
def test_a_broken_model_folder_is_named(trained, tmp_path, harm, message):
    harm(shutil.copytree(Path(trained["out"], "model"), tmp_path / "copy"))
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.load(tmp_path / "copy")


def test_every_public_name_resolves():
    for module in (seqmill, seqmill.extending):
        names = [getattr(module, name).__name__.removeprefix("seqmill.") for name in module.__all__]
        assert names == module.__all__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(["one", math.nan]), r"lines\[1\] should be a string"),
        (lambda model: model.search(["one"], prefixes=[None]), r"prefixes\[0\] should be a string"),
        (lambda model: model.score(["one"], [math.nan]), r"references\[0\] should be a string"),
        (lambda model: model.embed([math.nan]), r"lines\[0\] should be a string"),
        (lambda model: model.rerank(math.nan, ["one"]), "the query should be a string"),
        (lambda model: model.generate(["one"], nbest=np.arange(2)), "for nbest, call search"),
        (lambda model: model.generate(["one"], source_prefix="\ud800"), "lone surrogate"),
        (lambda model: model.embed(["one"], prompt="\ud800"), "lone surrogate"),
        (lambda model: model.embed(["one"], layer=np.arange(2)), "layer is top"),
        (lambda model: seqmill.load(["a", "b"]), "a string or a path, not list"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(model, call, message):
    with pytest.raises(seqmill.InputError, match=message):
        call(model)


def test_an_open_table_is_not_taken_for_lines(model, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"source": "one"}\n')
    with (
        open(tmp_path / "test.jsonl") as file,
        pytest.raises(seqmill.InputError, match="raw lines"),
    ):
        model.generate(file)
    assert model.generate(io.StringIO("one\n")) == model.generate(["one"])


def test_training_ignores_the_torch_modes_of_its_caller_and_restores_them(recipe, unbroken):
    with torch.inference_mode(), torch.no_grad(), torch.autocast("cpu"):
        torch.set_default_dtype(torch.float64)
        try:
            run = seqmill.train(recipe)
            assert torch.get_default_dtype() == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
    assert_same_run(run.path, unbroken())
