"""Against fairseq's own output: for a real model, and for those of make_fixtures.py."""

import argparse
import math
import os
import pickle
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from support import assert_close, rows, snapshot, weights

import seqmill
from seqmill.data.tokenizers.dictionary import read_symbols
from seqmill.interop.fairseq.checkpoint import read_checkpoint

FIXTURES = Path(__file__).with_name("fairseq")
FLAGS = {
    "--print-alignment": "--alignment",
    "--lenpen": "--length-penalty",
    "--unkpen": "--unknown-penalty",
    "--remove-bpe": "--remove-marks=bpe",
    "--min-len": "--min-length",
    "--max-len-b": "--max-length",
    "--prefix-size": "--prefix-tokens",
}


@pytest.fixture
def imported(cli, tmp_path):
    def run(checkpoint, dictionaries, *more):
        out = tmp_path / f"model-{len(list(tmp_path.glob('model-*')))}"
        result = cli(
            "import", "fairseq", checkpoint, "--dict-dir", dictionaries, "--out", out, *more
        )
        assert result.status == 0, result.err
        return out

    return run


def by_label(text):
    lines = defaultdict(list)
    for label, content in re.findall(r"^([STHDPA]-\d+)\t(.*)$", text, re.MULTILINE):
        lines[label].append(content)
    return lines


def assert_same_output(result, expected, kinds="STHDPA"):
    assert result.status == 0, result.err
    ours, theirs = by_label(result.out), by_label(expected)
    assert ours.keys() == theirs.keys() and ours
    for label in (label for label in theirs if label[0] in kinds):
        for found, wanted in zip(ours[label], theirs[label], strict=True):
            if label[0] in "HDP":
                (figures, _, found), (others, _, wanted) = (
                    x.partition("\t") for x in (found, wanted)
                )
                others = [*map(float, others.split())]
                # Both sides print four decimals, so the last may differ by one whatever the size.
                close = pytest.approx(others, rel=1e-4, abs=1.5e-4)
                assert [*map(float, figures.split())] == close, label
            assert found == wanted, label


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("search-*.txt")), ids=lambda file: file.stem)
def test_every_variant_and_option_gives_fairseqs_lines(imported, cli, file):
    expected = file.read_text("utf-8")
    data, names, *flags = expected.partition("\n")[0].split()
    models = [imported(FIXTURES / f"{name}.pt", FIXTURES / data) for name in names.split(":")]
    verb = "score" if "--score-reference" in flags else "generate"
    flags = [FLAGS.get(flag, flag) for flag in flags if flag != "--score-reference"]
    result = cli(verb, *models, "--input", FIXTURES / data, "--format", "fairseq", *flags)
    assert_same_output(result, expected)
    assert verb == "score" or re.search("BLEU4.*", expected)[0] in result.err
    assert "fairseq" not in sys.modules and "omegaconf" not in sys.modules


@pytest.mark.parametrize("given", ["data-bin", "text"])
def test_the_real_model_gives_fairseqs_lines(real_data, imported, cli, given):
    folder = real_data / "fairseq"
    options = ["--input", folder / "data-bin/valid"]
    if given == "text":
        options = ["--input", folder / "valid.en", "--reference", folder / "valid.de"]
    options = [imported(folder / "checkpoint.pt", folder), *options, "--format", "fairseq"]
    expected = (folder / "generate.beam5.nbest2.txt").read_text("utf-8")
    result = cli("generate", *options, "--nbest", 2, "--alignment")
    assert_same_output(result, expected)
    assert re.search("BLEU4.*", expected)[0] in result.err
    assert_same_output(cli("score", *options), (folder / "score-reference.txt").read_text("utf-8"))


def training_nll(run, data):
    """Score a run's model on its own training data, which its record would refuse."""
    (run.path / "model/seen.bin").unlink()
    return seqmill.load(run.path).evaluate({"data.valid": data})["nll"]


def test_with_sentencepiece_it_takes_raw_text_and_can_be_fine_tuned(real_data, imported, tmp_path):
    folder = real_data / "fairseq"
    model = imported(folder / "checkpoint.pt", folder, "--spm", folder / "spm.model")
    raw, pieces = (
        (folder / name).read_text("utf-8").splitlines() for name in ("valid.raw.en", "valid.en")
    )
    bare = seqmill.load(imported(folder / "checkpoint.pt", folder))
    expected = bare.generate(pieces, remove_marks="sentencepiece")
    assert seqmill.load(model).generate(raw) == expected and "▁" not in "".join(expected)

    files = {"source": folder / "valid.raw.en", "target": folder / "valid.raw.de"}
    before = seqmill.load(model).evaluate({"data.valid": files})
    assert seqmill.load(model).evaluate({"data.valid": folder / "data-bin"}) == pytest.approx(
        before, rel=0.01
    )
    recipe = {"task": "seq2seq", "out": tmp_path / "run", "model.init": model, "train.steps": 10}
    run = seqmill.train(recipe, {"data.train": files, "data.hold_out": 0})
    assert training_nll(run, files) < before["nll"]


@pytest.mark.parametrize("data", ["joint", "separate"])
def test_training_on_a_data_bin_equals_training_on_its_text(cli, imported, tmp_path, data):
    recipe = {"task": "seq2seq", "train.steps": 3, "log.every": 1, "model.preset": "tiny"}
    split = FIXTURES / data / "test"
    run = seqmill.train(recipe, {"data.train": split, "out": tmp_path / "bin"})
    lines = by_label(cli("score", run.path, "--input", split, "--format", "fairseq").out)
    files = {"source": tmp_path / "en", "target": tmp_path / "de"}
    for kind, file in zip("ST", files.values(), strict=True):
        file.write_text("".join(f"{lines[f'{kind}-{n}'][0]}\n" for n in range(6)), "utf-8")
    text = {"data.train": files, "tokenizer.path": run.path, "out": tmp_path / "text"}
    assert rows(seqmill.train(recipe, text).path) == rows(run.path, "train")
    assert ("source_embedding.weight" in weights(run.path / "model")) == (data == "separate")


def test_a_data_bin_is_read_in_either_direction(cli, imported):
    model = imported(FIXTURES / "tied.pt", FIXTURES / "joint")
    there, back = (
        by_label(cli("score", model, "--input", FIXTURES / name, "--format", "fairseq").out)
        for name in ("joint/test.en-de", "joint/test.de-en")
    )
    assert back["S-1"] == [there["T-1"][0].replace("<<unk>>", "<unk>")] != there["S-1"]


@pytest.mark.parametrize("data", ["joint", "separate"])
@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("test.en-de.en.bin", 8, "test.en-de.en.bin is shorter"),
        ("test.en-de.de.idx", 60, "not a whole fairseq data set"),
        ("dict.en.txt", 0, r"test.en-de.en.bin:1: has the id \d+, but .* only 4 symbols"),
        ("test.en-de.en.bin", None, "cannot read .*test.en-de.en.bin"),
    ],
)
def test_a_damaged_data_bin_is_named(cli, imported, tmp_path, data, file, keep, message):
    path = shutil.copytree(FIXTURES / data, tmp_path / "bin") / file
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    model = imported(FIXTURES / "tied.pt", FIXTURES / "joint")
    result = cli("generate", model, "--input", path.parent)
    assert result.status == 2 and re.search(message, result.err)


def test_a_data_bin_is_refused_where_it_cannot_be_meant(cli, trained):
    assert (
        "tokenizer of its own" in cli("generate", trained["out"], "--input", FIXTURES / "joint").err
    )
    result = cli("generate", trained["out"], "--input", FIXTURES / "joint/valid")
    assert result.status == 2 and "joint/test.en-de" in result.err


def test_dictionaries_give_fairseqs_ids(tmp_path):
    path = tmp_path / "dict.txt"
    lines = ["a 9", "\u00a0x 8", "<unk> 7 #fairseq:overwrite", "madeupword0000 0", "[de_DE] 1", ""]
    path.write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))
    assert read_symbols(path)[3:] == ["<unk>", "a", "\u00a0x", "<unk>", "madeupword0000", "[de_DE]"]
    for content, message in (("a 1\nb\n", ":2: expected"), ("a 1\na 2\n", ":2: a is listed")):
        path.write_text(content)
        with pytest.raises(seqmill.InputError, match=message):
            read_symbols(path)


def test_typed_markers_are_text(imported):
    model = seqmill.load(imported(FIXTURES / "tied.pt", FIXTURES / "joint"))
    typed, unknown = model.score(["one </s> <pad> <s>", "one x y z"], ["</s> eins", "q eins"])
    assert_close(typed.log_probs, unknown.log_probs, 1e-6)  # Only their rows of a batch differ.


def test_unknowns_are_replaced_by_what_they_attend_to(imported, cli, tmp_path):
    model = imported(FIXTURES / "pre.pt", FIXTURES / "separate")
    line = "Paris two Rome"
    ((plain,),) = seqmill.load(model).search([line], alignment=True)
    assert "<unk>" in plain.tokens
    table = {word: word.upper() for word in line.split()[1:]}
    (tmp_path / "table").write_text("Rome x\n" + "".join(f"{a} {b}\n" for a, b in table.items()))
    (tmp_path / "in").write_text(line)
    for options, known in (([], {}), (["--dictionary", tmp_path / "table"], table)):
        copied = [known.get(word := line.split()[place], word) for place in plain.alignment]
        expected = [b if a == "<unk>" else a for a, b in zip(plain.tokens, copied, strict=True)]
        result = cli("generate", model, "--input", tmp_path / "in", "--replace-unknown", *options)
        assert result.out.split() == expected


def test_a_prefix_keeps_its_unknown_words_whatever_the_penalty(imported):
    model = seqmill.load(imported(FIXTURES / "pre.pt", FIXTURES / "separate"))
    options = {"prefixes": ["Rom"], "replace_unknown": True}
    free, strict = (
        model.search(["x two six"], unknown_penalty=n, **options)[0][0] for n in (0, math.inf)
    )
    assert strict.text == free.text and strict.text.startswith("Rom zwei")
    assert strict.score == pytest.approx(free.score)


def test_source_and_target_keep_their_own_limits(imported):
    model = seqmill.load(imported(FIXTURES / "learned.pt", FIXTURES / "joint"))
    for source, reference, limit in (("one " * 50, "eins", 39), ("one", "eins " * 50, 29)):
        with pytest.raises(
            seqmill.InputError, match=f"50 tokens, and the model's limit is {limit}"
        ):
            model.score([source], [reference])


def test_mistaken_input_is_pointed_out(imported, cli, tmp_path):
    model, file = imported(FIXTURES / "tied.pt", FIXTURES / "joint"), tmp_path / "in"
    file.write_text("One two.")
    assert "100% of the input's tokens are unknown" in cli("generate", model, "--input", file).err
    for words, message in (
        (["--input", FIXTURES / "joint", "--replace-unknown"], "needs the source as text"),
        (["--input", FIXTURES / "joint/test.en-de.en.bin"], "name one of"),
        (["--input", file, "--top-k", 3], "--top-k and --top-p .* turn --sample on"),
        (
            ["--input", "/dev/null", "--replace-unknown", "--dictionary", file, "--output", file],
            "also an input",
        ),
    ):
        result = cli("generate", model, *words)
        assert result.status == 2 and re.search(message, result.err)


def changed(tmp_path, settings=(), more_weights=(), zipped=True, **content):
    stored, found = read_checkpoint(FIXTURES / "tied.pt")
    content |= {"args": argparse.Namespace(**stored | dict(settings))}
    content |= {"model": found | dict(more_weights)}
    torch.save(content, tmp_path / "changed.pt", _use_new_zipfile_serialization=zipped)
    return tmp_path / "changed.pt"


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_callable_named_in_the_pickle_is_not_run(imported, cli, tmp_path, zipped):
    payload = Payload(tmp_path / "ran")
    path = changed(tmp_path, {"user_dir": payload}, {"hook": payload}, zipped, extra_state=payload)
    ours, clean = (weights(imported(x, FIXTURES / "joint")) for x in (path, FIXTURES / "tied.pt"))
    torch.testing.assert_close(ours, clean, rtol=0, atol=0)
    path.write_bytes(pickle.dumps(payload))
    assert cli("import", "fairseq", path, "--dict-dir", ".", "--out", tmp_path / "x").status == 2
    assert not (tmp_path / "ran").exists()
    pickle.loads(path.read_bytes())
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_are_read_as_torch_reads_them(tmp_path, zipped):
    base = torch.arange(24.0).view(4, 6)
    odd = {"view": base[1:, ::2], "turned": base.T, "half": base.half(), "brain": base.bfloat16()}
    odd |= {"parameter": torch.nn.Parameter(base + 1), "empty": base[:0]}
    _, found = read_checkpoint(changed(tmp_path, (), odd, zipped))
    assert all(torch.equal(found[name], value.float()) for name, value in odd.items())


@pytest.mark.parametrize(
    ("settings", "more_weights", "words", "message"),
    [
        ({"arch": "fconv_self_att_wp"}, {}, [], "has the architecture fconv_self_att_wp"),
        ({"arch": "transformer_lm_gpt"}, {}, [], "has the architecture transformer_lm_gpt"),
        ({}, {"decoder.project_out_dim.weight": torch.ones(1)}, [], "not supported: decoder.proj"),
        ({"activation_fn": "tanh"}, {}, [], "activation_fn=tanh"),
        ({}, {}, ["encoder_attention_heads=3"], "encoder_attention_heads=3 does not divide"),
        ({}, {}, ["encoder-normalize-before=true", "decoder_normalize_before=1"], "it lacks"),
        ({}, {}, ["dropuot=0"], "did you mean dropout"),
        ({}, {}, ["dropout=2"], "dropout=2"),
        (
            {},
            {},
            ["source_lang=fr", "--dict-dir", FIXTURES / "separate"],
            "holds dict.de.txt, dict.en.txt, .* source_lang=fr",
        ),
        ({}, {}, ["--dict-dir", FIXTURES / "separate"], r"gives 16 symbols.* has 32 in encoder"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(
    cli, tmp_path, settings, more_weights, words, message
):
    path = changed(tmp_path, settings, more_weights)
    before = snapshot(tmp_path)
    usual = [] if "--dict-dir" in words else ["--dict-dir", FIXTURES / "joint"]
    options = [*usual, "--out", tmp_path / "out", *words]
    result = cli("import", "fairseq", path, *options)
    assert result.status == 2 and re.fullmatch(f"error: .*{message}.*\n", result.err)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["tied.pt", "old.pt"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cut_off_checkpoint_is_one_error(tmp_path, name, share):
    content = (FIXTURES / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(seqmill.InputError, match="not a whole PyTorch checkpoint"):
        read_checkpoint(tmp_path / name)


def test_an_imported_convs2s_trains_on_and_is_not_exported(imported, cli, tmp_path):
    model, data = imported(FIXTURES / "fconv.pt", FIXTURES / "separate"), FIXTURES / "separate/test"
    recipe = {"task": "seq2seq", "model.init": model, "data.train": data}
    before = seqmill.load(model).evaluate({"data.valid": data})["nll"]
    own = {"train.steps": 5, "optim.name": "adamw", "model.dropout": 0, "out": tmp_path / "run"}
    assert training_nll(seqmill.train(recipe, own), data) < before
    assert "no ConvS2S" in cli("export", model, "--to", "transformers", "--out", tmp_path / "x").err


@pytest.mark.parametrize("layers", ["__import__('os').getcwd()", "[(16,3)]*10**9", "[(16,3)]"])
def test_a_list_of_layers_is_read_and_never_run(cli, tmp_path, layers):
    arguments = "--dict-dir", FIXTURES / "separate", "--out", tmp_path, f"encoder_layers={layers}"
    result = cli("import", "fairseq", FIXTURES / "fconv.pt", *arguments)
    assert result.status == 2 and re.search("not a list of layers|lists 1 layers", result.err)
