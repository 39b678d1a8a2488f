"""`--engine ctranslate2`, against our own search."""

import pytest
import torch
from support import TOY_RECIPES, number_pairs, write_lines

import seqmill

SOURCES = [*(source for source, _ in number_pairs(30, 5)), "", "one two"]


@pytest.fixture(scope="module")
def both(trained):
    return [seqmill.load(trained["out"], engine=x) for x in ("seqmill", "ctranslate2")]


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 1},
        {"batch_size": 7, "alignment": True},
        {"length_penalty": 0.0},
        {"beam": 1, "no_repeat": 1},
        {"beam": 1, "min_length": 5},
    ],
)
def test_the_same_best_outputs_and_scores(both, options, any_bytes):
    for ours, theirs in zip(*(model.search(SOURCES, **options) for model in both), strict=True):
        assert [(x.text, x.alignment) for x in theirs] == [(x.text, x.alignment) for x in ours]
        # It shares the probability of forbidden tokens among the others.
        # So its score is no lower than ours, but for the rounding of log-probabilities near 1.
        for a, b in zip(ours, theirs, strict=True):
            assert a.score - 1e-5 * max(1, -a.score) < b.score < 0
        if options.get("beam") != 1:
            assert [x.score for x in theirs] == pytest.approx([x.score for x in ours], rel=0.03)


def test_each_line_keeps_to_its_own_limit_and_prefix(both):
    options = {"beam": 1, "max_length": 2, "max_length_ratio": 0.5}
    options["prefixes"] = ["neun" * (n % 2) for n in range(len(SOURCES))]
    ours, theirs = (model.generate(SOURCES, **options) for model in both)
    assert theirs == ours
    ours, theirs = (
        [x.finish_reason for found in model.search(SOURCES, **options) for x in found]
        for model in both
    )
    assert theirs == ours and set(ours) == {"stop", "length"}


@pytest.mark.parametrize("engine", ["ctranslate2", "ctranslate2-int8"])
def test_the_command(both, trained, cli, tmp_path, engine):
    lines = write_lines(tmp_path / "lines", SOURCES)
    result = cli("generate", trained["out"], "--input", lines, "--engine", engine, "--nbest", 2)
    found = result.out.split("\n")[:-1]
    assert len(found) == 2 * len(SOURCES)
    assert sum(a != b for a, b in zip(found[::2], both[0].generate(SOURCES), strict=True)) <= 1


def test_what_it_cannot_do_is_refused(both, trained, tmp_path):
    with pytest.raises(seqmill.InputError, match="sample is not for the CTranslate2 engine"):
        both[1].generate(SOURCES, sample=True)
    with pytest.raises(seqmill.InputError, match="not an ensemble"):
        seqmill.load(trained["out"], trained["out"], engine="ctranslate2")
    with pytest.raises(seqmill.InputError, match="engine=onnx: should be one of seqmill"):
        seqmill.load(trained["out"], engine="onnx")
    for name in ("mask_predict", "convs2s", "elmo"):
        run = seqmill.train(TOY_RECIPES[name](tmp_path), {"out": tmp_path / name, "train.steps": 1})
        with pytest.raises(seqmill.InputError, match="for Transformers of task=seq2seq"):
            seqmill.load(run.path, engine="ctranslate2")


def test_loading_it_leaves_torch_its_threads(trained):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        seqmill.load(trained["out"], engine="ctranslate2")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_evaluating_does_not_use_the_engine(both, monkeypatch):
    ours, theirs = both
    monkeypatch.delattr(theirs._predictor, "_translator")
    assert theirs.evaluate() == ours.evaluate()
