import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import assert_same_run, run_command, snapshot, words

import seqmill


def test_help_does_not_import_torch():
    for arguments in (["--help"], ["train", "--help"], ["--version"]):
        command = [sys.executable, "-X", "importtime", "-m", "seqmill", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "seqmill" in result.stdout and "typer" in result.stderr
        assert not re.search(r"\b(torch|numpy)\b", result.stderr)


def test_help_shows_defaults_without_escapes(cli):
    text = cli("generate", "--help").out
    assert "[default:" in text and "\\[" not in text


def test_words_a_recipe_file_and_python_give_one_run(recipe, tmp_path, cli):
    result = cli("train", *words(recipe))
    assert (result.status, result.out) == (0, "")
    (tmp_path / "lr=1.yaml").write_text(yaml.safe_dump(recipe | {"seed": 9}))
    assert cli("train", tmp_path / "lr=1.yaml", "seed=1", f"out={tmp_path}/file").status == 0
    assert_same_run(recipe["out"], tmp_path / "file")
    assert_same_run(recipe["out"], seqmill.train(recipe, {"out": tmp_path / "python"}).path)


def file_of(content, *keys):
    def change(recipe):
        for key in keys:
            Path(recipe[key]).write_bytes(content)

    return change


def foreign(name):
    def change(recipe):
        Path(recipe["out"]).mkdir(parents=True)
        Path(recipe["out"], name).write_text("mine")

    return change


SOURCE, TARGET, VALID = "data.train.source", "data.train.target", "data.valid.target"
REFUSALS = {
    "missing": ({SOURCE: "nowhere.en"}, "data.train.source: there is no file nowhere.en"),
    "missing validation": ({VALID: "nowhere.de"}, "data.valid.target: there is no file"),
    "folder": ({SOURCE: "."}, "is a folder"),
    "half a pair": ({TARGET: None}, "data.train.target is missing"),
    "empty": (file_of(b"", SOURCE), "train.source is empty"),
    "only a mark": (file_of(b"\xef\xbb\xbf", SOURCE, TARGET), "train.source holds no examples"),
    "all blank": (file_of(b"\n" * 60, SOURCE), "no pair can be used"),
    "all too long": (
        {"data.max_length": 2, "tokenizer.vocab_size": 260},
        "there are 60 over data.max_length",
    ),
    "unequal": (file_of(b"a\nb\n", TARGET), "source has 60 lines but .*target has 2 lines"),
    "blank tail": (file_of(b"a\n" * 59 + b"\n\n", TARGET), r"61 lines \(2 blank at the end"),
    "unequal validation": (file_of(b"a\n" * 8, VALID), "has 7 lines but .* has 8 lines"),
    "undecodable": (file_of(b"a\n\xe4\n" * 30, TARGET), "train.target:2: .*data.train.encoding"),
    "undecodable validation": (file_of(b"\xe4\n" * 7, VALID), "valid.target:1: "),
    "misspelt key": ({"train.epoch": 2}, "unknown key train.epoch; did you mean train.epochs"),
    "misspelt task": ({"task": "seq2sec"}, "did you mean seq2seq"),
    "misspelt task key": ({"task": None, "tsak": "seq2seq"}, "did you mean task"),
    "no task": ({"task": None}, "task is missing"),
    "no out": ({"out": None}, "out is missing"),
    "no data": ({SOURCE: None, TARGET: None}, "data.train is missing"),
    "shape": ({"model.heads": 3}, r"model.width \(16\) must be a multiple of model.heads \(3\)"),
    "rotary shape": ({"model.heads": 16, "model.positions": "rotary"}, "to be even"),
    "no layers": ({"model.layers": 0}, "model.layers=0"),
    "too large": ({"model.width": 65536, "model.layers": 9}, "parameters .* memory"),
    "vocabulary": ({"tokenizer.vocab_size": 100}, "tokenizer.vocab_size=100"),
    "metric": ({"valid.metric": "rouge"}, "valid.metric=rouge: should be one of"),
    "device": ({"train.device": "cuda:99"}, "no device cuda:99"),
    "init": ({"model.init": "./nowhere"}, "nowhere is not a run folder"),
    "foreign folder": (foreign("thesis.tex"), "not a seqmill run, such as thesis.tex"),
    "foreign recipe": (foreign("recipe.yaml"), "not a seqmill run, such as recipe.yaml"),
    "out is a file": (lambda recipe: recipe.update(out=recipe[SOURCE]), "is a file"),
    "out in a file": (lambda recipe: recipe.update(out=recipe[SOURCE] + "/x"), "cannot be written"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_input_gives_one_message_and_changes_nothing(recipe, tmp_path, cli, case):
    change, message = REFUSALS[case]
    recipe["out"] = tmp_path / "runs/new"
    recipe.update(change) if isinstance(change, dict) else change(recipe)
    before = snapshot(tmp_path), set(tmp_path.rglob("*"))
    result = cli("train", *words({key: x for key, x in recipe.items() if x is not None}))
    assert (result.status, result.out) == (2, "")
    (error,) = [line for line in result.err.splitlines() if line.startswith(("error", "warning"))]
    assert re.search(message, error)
    assert (snapshot(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "model.width would be 16, but .* have 64"),
        (
            {"model.width": 64, "model.heads": 4, "model.ffn": 128, "tokenizer.vocab_size": 300},
            "its own",
        ),
    ],
)
def test_a_start_from_weights_that_do_not_fit_is_refused(recipe, trained, cli, change, message):
    result = cli("train", *words(recipe | change), f"model.init={trained['out']}")
    assert result.status == 2 and re.search(message, result.err)


def test_the_real_command_prints_no_traceback(tmp_path):
    result = run_command("train", "missing.yaml", cwd=tmp_path, text=True)
    assert result.returncode == 2
    assert (
        result.stderr == "error: cannot read the recipe missing.yaml: No such file or directory\n"
    )
