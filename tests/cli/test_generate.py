import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import COMMAND, number_pairs, rows, snapshot, write_lines, write_pairs

import seqmill

PAIRS = [*number_pairs(20, 6), ("", "leer"), ("five\u2028six", "fünf sechs 汉")]


@pytest.fixture
def files(tmp_path):
    return list(write_pairs(tmp_path, "test", PAIRS).values())


def test_the_printed_scores_are_those_of_the_sacrebleu_command(trained, files, tmp_path, cli):
    output = tmp_path / "output"
    options = ["--input", files[0], "--reference", files[1], "--output", output]
    result = cli("generate", trained["out"], *options)
    assert (result.status, result.out) == (0, "")
    expected = seqmill.load(trained["out"]).generate(source for source, _ in PAIRS)
    assert output.read_bytes().decode() == "".join(f"{line}\n" for line in expected)

    command = [sys.executable, "-m", "sacrebleu", files[1], "-i", output, "-m", "bleu", "chrf"]
    printed = subprocess.run([*command, "-w", "2"], capture_output=True, check=True).stdout
    for metric in json.loads(printed):
        assert f"{metric['name'][:4]} {metric['score']:.2f}  {metric['signature']}" in result.err


def test_nbest_as_text_and_as_json_lines(trained, files, cli):
    arguments = ["generate", trained["out"], "--input", files[0], "--nbest", 2]
    text = cli(*arguments).out.splitlines()
    records = [json.loads(line) for line in cli(*arguments, "--format", "jsonl").out.splitlines()]
    assert len(text) == 2 * len(records) == 2 * len(PAIRS)
    for number, record in enumerate(records):
        assert (record["line"], record["source"]) == (number + 1, PAIRS[number][0])
        texts = [item["text"] for item in record["hypotheses"]] or ["", ""]
        assert texts == text[2 * number : 2 * number + 2]


def test_a_pipe_is_answered_line_by_line_in_utf8_whatever_the_locale(trained, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    lines = ["five five", "", "one"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*COMMAND, "generate", trained["out"]], **pipes) as child:
        for line, expected in zip(lines, seqmill.load(trained["out"]).generate(lines), strict=True):
            child.stdin.write(f"{line}\n".encode())
            assert child.stdout.readline().decode() == f"{expected}\n"
    assert child.returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input nowhere --output old", "cannot read nowhere"),
        ("--input empty --output old", "empty is empty"),
        ("--input latin --output old", "latin:2: .*--encoding=cp1252"),
        ("--input good --reference old --output new", "good has 2 lines but old has 1 line"),
        ("--input good --output good", "is also an input"),
        ("--input good --reference nowhere --output old", "cannot read nowhere"),
        ("--input good --output no/folder", "cannot write no/folder"),
        ("--input good --output .", "cannot write"),
        ("--input good --output old --beam 0", "beam must be"),
        ("--input good --output old --encoding klingon", "--encoding=klingon"),
    ],
)
def test_bad_input_overwrites_nothing(trained, tmp_path, monkeypatch, cli, options, message):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"good": ["one", "two"], "old": ["mine"], "empty": []}.items():
        write_lines(tmp_path / name, lines)
    (tmp_path / "latin").write_bytes(b"one\nf\xfcnf\n")
    before = snapshot(tmp_path)
    result = cli("generate", trained["out"], *options.split())
    assert (result.status, result.out) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.err)
    assert snapshot(tmp_path) == before


def test_evaluate_repeats_the_best_validation(trained, cli):
    metrics = json.loads(cli("evaluate", trained["out"]).out)
    best = max(reversed(rows(trained["out"], "valid")), key=lambda row: row["chrf"])
    assert metrics == {name: best[name] for name in ("loss", "nll", "perplexity", "bleu", "chrf")}


def test_evaluate_on_other_data_agrees_with_generate(trained, files, cli):
    other = [f"data.valid.source={files[0]}", f"data.valid.target={files[1]}", "valid.beam=5"]
    metrics = json.loads(cli("evaluate", f"{trained['out']}/model", *other).out)
    summary = cli("generate", trained["out"], "--input", files[0], "--reference", files[1]).err
    assert f"BLEU {metrics['bleu']:.2f}" in summary


@pytest.mark.parametrize(
    ("folder", "word", "message"),
    [
        ("model", "valid.beam=2", "data.valid is missing"),
        ("", "optim.lr=1", "optim.lr has no effect"),
        ("", "data.valid.source=x", "data.valid.target is missing"),
    ],
)
def test_evaluate_refuses_what_it_cannot_use(trained, cli, folder, word, message):
    result = cli("evaluate", f"{trained['out']}/{folder}", word)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_an_output_file_is_replaced_and_keeps_its_permissions(trained, cli, tmp_path, parent):
    if parent and not os.access(parent, os.W_OK):
        pytest.skip(f"needs {parent}")
    source = write_lines(tmp_path / "in", ["one", "two"])
    with tempfile.NamedTemporaryFile(dir=parent) as file:
        output = write_lines(Path(file.name), ["old"])
        assert cli("generate", trained["out"], "--input", source, "--output", output).status == 0
        assert len(output.read_text().splitlines()) == 2 and output.stat().st_mode & 0o777 == 0o600
