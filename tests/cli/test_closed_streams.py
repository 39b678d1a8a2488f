"""A command that is started with a standard stream closed does its work, or says why it cannot."""

import os
import subprocess
import sys

import pytest
from support import COMMAND, words, write_lines

import seqmill


@pytest.fixture
def close(monkeypatch):
    """Leave a stream as Python does when it starts without that descriptor."""

    def close(name):
        monkeypatch.setattr(sys, name, None)
        monkeypatch.setattr(sys, f"__{name}__", None)

    return close


@pytest.mark.parametrize("command", ["generate", "score", "embed"])
def test_a_closed_stdin_is_not_an_empty_input(trained, cli, close, command):
    close("stdin")
    result = cli(command, trained["out"])
    assert result == (2, "", "error: stdin is closed; name a file with --input\n")


@pytest.mark.parametrize("command", ["generate", "evaluate", "check", "verify"])
def test_a_result_is_not_lost_to_a_closed_stdout(trained, tmp_path, cli, close, command):
    arguments = {
        "generate": [trained["out"], "--input", write_lines(tmp_path / "in", ["one"])],
        "evaluate": [trained["out"]],
    }.get(command, words(trained))
    close("stdout")
    result = cli(command, *arguments)
    assert result.status == 2 and result.err.startswith("error: stdout is closed")


def test_commands_that_need_neither_stream_do_without_them(recipe, tmp_path, cli, close):
    close("stdin"), close("stdout")
    assert cli("train", *words(recipe)).status == 0
    generate = ["generate", recipe["out"], "--input", recipe["data.valid.source"], "--beam", 1]
    assert "BLEU" in cli(*generate, "--quiet", "--reference", recipe["data.valid.target"]).err
    assert cli(*generate, "--output", tmp_path / "out").status == 0
    assert (tmp_path / "out").read_bytes().count(b"\n") == 7


def test_with_stderr_closed_the_summary_stays_out_of_stdout(trained):
    result = subprocess.run(
        [*COMMAND, "generate", trained["out"]],
        input=b"one two\n",
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.close(2),
    )
    (expected,) = seqmill.load(trained["out"]).generate(["one two"])
    assert (result.returncode, result.stdout.decode()) == (0, f"{expected}\n")
