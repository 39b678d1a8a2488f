"""`--engine ctranslate2`, against our own search."""

from types import SimpleNamespace

import ctranslate2
import pytest
import torch
from support import TOY_RECIPES, number_pairs, write_lines

import seqmill
from seqmill.core.model_folder import ModelFolder
from seqmill.interop.ct2 import cublas
from seqmill.interop.ct2.predictor import _load_translator
from seqmill.utils.hardware import Hardware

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


@pytest.fixture
def mock_gpu(monkeypatch):
    """A CTranslate2 that needs cuBLAS 12 on a GPU, as its wheels do, and then runs on the CPU."""
    real_translator, loaded, devices = ctranslate2.Translator, [], []

    def translator(path, device, device_index, **options):
        devices.append((device, device_index))
        real = real_translator(path, "cpu", **options)

        def translate_batch(*arguments, **options):
            if device == "cuda" and not any(path.endswith("libcublas.so.12") for path in loaded):
                raise RuntimeError("Library libcublas.so.12 is not found or cannot be loaded")
            return real.translate_batch(*arguments, **options)

        return SimpleNamespace(translate_batch=translate_batch)

    monkeypatch.setattr(ctranslate2, "Translator", translator)
    monkeypatch.setattr(cublas, "CDLL", loaded.append)
    return devices


def load_translator(trained, device):
    folder = ModelFolder.open(trained["out"])
    return _load_translator(
        folder.task, folder.load(), Hardware(torch.device(device), "fp32"), False
    )


def test_on_a_gpu_cublas_12_is_found_in_its_wheel_or_asked_for(
    trained, mock_gpu, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(cublas, "_WHEEL", "absent-cublas")
        with pytest.raises(seqmill.InputError, match=r"so\.12 .*pip install absent-cublas"):
            load_translator(trained, "cuda:1")

    record = tmp_path / "nvidia_cublas_cu12-12.9.dist-info/RECORD"
    names = [f"nvidia/cublas/lib/{name}.so.12" for name in ("libcublasLt", "libcublas")]
    for path in (record, *(tmp_path / name for name in names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{name},,\n" for name in names))
    monkeypatch.syspath_prepend(tmp_path)
    load_translator(trained, "cuda:1")
    load_translator(trained, "mps")
    assert mock_gpu == [("cuda", 1), ("cuda", 1), ("cpu", 0)]
