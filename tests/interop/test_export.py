"""Each export is run as its model card says, in the real library."""

import io
import re
from pathlib import Path

import pytest
import sentencepiece
from support import VARIANTS, number_pairs

import seqmill
from seqmill.interop.ct2.exporter import Ctranslate2Exporter
from seqmill.interop.hf.base import TransformersExporter

FIXTURES = Path(__file__).with_name("fairseq")
LIBRARIES = ["transformers", "ctranslate2"]
SOURCES = [source for source, _ in number_pairs(4, 5)]


def as_the_card_says(folder, text):
    """But greedily and briefly, since these models are hardly trained."""
    code = re.search(r"```python\n.*?\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = re.sub(r"max_decoding_length=\d+", "max_decoding_length=10", code)
    code = code.replace("beam_size=5", "beam_size=1")
    code = code.replace('"pt"))', '"pt"), num_beams=1, max_length=11)')
    names = {"folder": str(folder), "text": text}
    exec(code, names)
    return names["output"]


def assert_exports(cli, model, library, out, sources=SOURCES):
    result = cli("export", model, "--to", library, "--out", out)
    assert result.status == 0 and len(result.err.splitlines()) == 2, result.err
    expected = seqmill.load(model).generate(sources, beam=1, max_length=10)
    assert [as_the_card_says(out, text) for text in sources] == expected


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_default_model(trained, cli, tmp_path, library):
    assert_exports(cli, trained["out"], library, tmp_path / "out", [*SOURCES, "one </s> 汉 <pad>"])


def test_int8_is_smaller_and_close(trained, cli, tmp_path):
    for name, options in (("full", []), ("small", ["--int8"])):
        options += ["--out", tmp_path / name, "--input", trained["data.valid.source"]]
        assert "on 50 lines" in cli("export", trained["out"], "--to", "ctranslate2", *options).err
    small, full = ((tmp_path / name / "model.bin").stat().st_size for name in ("small", "full"))
    assert small < full / 2
    cli(
        "import",
        "fairseq",
        FIXTURES / "pre.pt",
        "--dict-dir",
        FIXTURES / "separate",
        "--out",
        tmp_path / "untied",
    )
    result = cli(
        "export", tmp_path / "untied", "--to", "ctranslate2", "--int8", "--out", tmp_path / "out"
    )
    assert result.status == 0 and "With int8 arithmetic too" in result.err


@pytest.mark.parametrize(
    ("library", "changes", "refusal"),
    [
        *((name, {"tie_output": False, "activation": "gelu_tanh"}, None) for name in LIBRARIES),
        *((name, {"norm_place": "post"}, None) for name in LIBRARIES),
        *((name, {"positions": "learned"}, None) for name in LIBRARIES),
        ("ctranslate2", VARIANTS["post-learned-gelu"], None),
        ("ctranslate2", {"norm": "rms", "activation": "swiglu"}, None),
        ("ctranslate2", {"positions": "rotary"}, None),
        ("ctranslate2", {"positions": "rotary", "norm_place": "post"}, None),
        ("transformers", {"positions": "rotary"}, "no transformers class has .*positions=rotary"),
        (
            "transformers",
            VARIANTS["post-learned-gelu"],
            "no transformers class has .*norm_place=post",
        ),
        ("transformers", {"norm": "rms"}, "no transformers class has model.norm=rms"),
    ],
)
def test_each_variant_is_exported_or_refused(recipe, cli, tmp_path, library, changes, refusal):
    recipe |= {f"model.{key}": value for key, value in changes.items()} | {"data.valid": None}
    run = seqmill.train(recipe, {"train.steps": 1 if refusal else 30})
    if refusal is None:
        assert_exports(cli, run.path, library, tmp_path / "out")
    else:
        result = cli("export", run.path, "--to", library, "--out", tmp_path / "out")
        assert result.status == 2 and re.search(refusal, result.err)
        assert not (tmp_path / "out").exists()


def sentencepiece_model(path, **options):
    content, lines = io.BytesIO(), [line for pair in number_pairs(200, 1) for line in pair]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=content, minloglevel=2, **options
    )
    path.write_bytes(content.getvalue())
    return path


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_sentencepiece_vocabulary(recipe, cli, tmp_path, library):
    recipe["tokenizer.path"] = sentencepiece_model(tmp_path / "spm", vocab_size=35)
    assert_exports(cli, seqmill.train(recipe, {"train.steps": 30}).path, library, tmp_path / "out")


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["tied", "learned", "hydra", "pre", "post"])
def test_models_from_fairseq(cli, tmp_path, library, name):
    separate = name in ("pre", "post")
    options = ["--dict-dir", FIXTURES / ("separate" if separate else "joint")]
    cli("import", "fairseq", FIXTURES / f"{name}.pt", *options, "--out", tmp_path / "model")
    if separate and library == "transformers":
        result = cli("export", tmp_path / "model", "--to", library, "--out", tmp_path / "out")
        assert result.status == 2 and "two" in result.err
    else:
        assert_exports(cli, tmp_path / "model", library, tmp_path / "out")


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_real_fairseq_model_with_sentencepiece(real_data, cli, tmp_path, library):
    folder = real_data / "fairseq"
    options = ["--dict-dir", folder, "--spm", folder / "spm.model", "--out", tmp_path / "model"]
    cli("import", "fairseq", folder / "checkpoint.pt", *options)
    sources = (folder / "valid.raw.en").read_text("utf-8").splitlines()[:4]
    assert_exports(cli, tmp_path / "model", library, tmp_path / "out", sources)


@pytest.mark.parametrize("target", [TransformersExporter, Ctranslate2Exporter])
def test_an_export_that_disagrees_is_not_kept(trained, cli, tmp_path, monkeypatch, target):
    write = target.write

    def faulty(self, folder):
        bias = self.model.decoder.blocks[0].cross.layer.q.bias
        bias += 0.1
        write(self, folder)
        bias -= 0.1

    monkeypatch.setattr(target, "write", faulty)
    result = cli(
        "export", trained["out"], "--to", target.library.lower(), "--out", tmp_path / "out"
    )
    assert result.status == 1 and "disagrees" in result.err and not list(tmp_path.iterdir())


def test_a_folder_that_holds_files_is_left_alone(trained, cli, tmp_path):
    (tmp_path / "mine").touch()
    result = cli("export", trained["out"], "--to", "ctranslate2", "--out", tmp_path)
    assert result.status == 2 and [path.name for path in tmp_path.iterdir()] == ["mine"]
