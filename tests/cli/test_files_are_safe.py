"""A command never writes over its input, leaves nothing behind, and verifies what it reads."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import forks
import pytest
from safetensors.torch import load_file, save_file
from support import COMMAND, newest_checkpoint, snapshot, write_lines

import seqmill
from seqmill import InputError
from seqmill.utils.files import atomic_write, new_folder


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained["out"], tmp_path / "run"))


@pytest.fixture
def lines(tmp_path):
    return write_lines(tmp_path / "γραμμές.txt", ["one two", "three"])


def test_stdin_is_not_replaced_and_an_input_is_not_appended_to(run, lines, cli, monkeypatch):
    before = lines.read_bytes()
    with lines.open() as stdin, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        result = cli("generate", run, "--output", lines)
    assert result.status == 2 and "is also an input" in result.err
    with lines.open("a") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        result = cli("generate", run, "--input", lines)
    assert result.status == 2 and "is also an input" in result.err
    assert lines.read_bytes() == before


def test_no_file_of_a_model_or_a_run_is_an_output(run, lines, cli, tmp_path):
    (tmp_path / "link").symlink_to(run / "model/tokenizer.json")
    before = snapshot(run)
    kept = [path for path in before if "tensorboard" not in path.parts]
    for path in (*kept, tmp_path / "link", run / "model/tokenizer.model"):
        result = cli("generate", run, "--input", lines, "--output", path)
        assert result.status == 2 and "would change the" in result.err, path
    assert snapshot(run) == before
    for path in (run / "test.hyp", run / "model/test.hyp") * 2:
        assert cli("generate", run, "--input", lines, "--output", path).status == 0


def test_a_model_is_written_into_the_working_folder_without_replacing_it(
    run, cli, tmp_path, monkeypatch
):
    """Like a mount point, the folder must stay the one that it was."""
    (tmp_path / "here/lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert cli("average", run, "--last", 1, "--out", ".").status == 0
    assert cli("average", run, "--last", 1, "--out", tmp_path / "new").status == 0
    assert sorted(os.listdir()) == sorted([*os.listdir(tmp_path / "new"), "lost+found"])
    assert seqmill.load(".").generate(["one"]) == seqmill.load(tmp_path / "new").generate(["one"])


@pytest.mark.parametrize("name", ["empty", "a/b/new"])
def test_a_folder_that_fails_to_be_written_leaves_nothing(tmp_path, name):
    (tmp_path / "empty").mkdir()
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / name) as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


def test_a_folder_that_another_command_has_filled_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="exists already"), new_folder(tmp_path) as folder:
        (folder / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("theirs")
    assert snapshot(tmp_path) == {tmp_path / "config.json": b"theirs"}


def test_sigterm_leaves_no_temporary_file(run, tmp_path):
    (folder := tmp_path / "out").mkdir()
    command = [*COMMAND, "generate", run, "--output", folder / "hypotheses"]
    with forks.Popen(command, stdin=subprocess.PIPE) as child:
        while not list(folder.glob(".partial-*/content")):
            assert child.poll() is None
            time.sleep(0.02)
        child.terminate()
        assert child.wait() == -signal.SIGTERM
    assert os.listdir(folder) == []


def test_the_next_write_removes_a_dead_process_s_temporary_file_but_not_a_live_one_s(tmp_path):
    with atomic_write(tmp_path / "live") as live:
        live.write_text("live")
        # A copy has no process holding its lock.
        shutil.copytree(live.parent, f"{live.parent}0")
        with atomic_write(tmp_path / "next") as following:
            following.touch()
    assert snapshot(tmp_path) == {tmp_path / "live": b"live", tmp_path / "next": b""}
    assert len(os.listdir(tmp_path)) == 2


def test_any_damaged_block_of_weights_is_refused(run):
    path = run / "model/model.safetensors"
    whole = path.read_bytes()
    for start in range(0, len(whole), len(whole) // 7):
        path.write_bytes(whole[:start] + bytes(64) + whole[start + 64 :])
        with pytest.raises(InputError, match="is damaged"):
            seqmill.load(run)


def test_a_checkpoint_in_format_1_is_verified_by_its_index(run):
    path = newest_checkpoint(run) / "model.safetensors"
    save_file({name: value * 0 for name, value in load_file(path).items()}, path)
    with pytest.raises(InputError, match=r"is damaged.*checkpoint\.json"):
        seqmill.load(path.parent)


@pytest.mark.parametrize("value", [0.5, math.nan, math.inf])
def test_weights_may_be_edited_but_must_stay_numbers(run, lines, cli, value):
    path = run / "model/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = max(weights)
    weights[name].view(-1)[-1] = value
    save_file(weights, path)
    result = cli("generate", run, "--input", lines)
    assert result.status == (0 if value == 0.5 else 2)
    assert (f"{name} holds {value}" in result.err) == (value != 0.5)


@pytest.mark.parametrize(
    "arguments",
    [
        "generate model --beam 2 --beam=3",
        "score model --input a --input b",
        "export model --to transformers --out a --out b",
        "import fairseq a.pt --dict-dir a --dict-dir b --out c",
    ],
)
def test_a_repeated_option_is_refused(cli, arguments):
    result = cli(*arguments.split())
    assert result.status == 2 and "is given 2 times" in result.err
