"""Windows, as far as Linux can imitate it: what its Python lacks, and what its files refuse."""

import errno
import importlib
import os
import re
import runpy
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from support import ONE_UPDATE, TOY_RECIPES, assert_same_run, words

import seqmill
from seqmill.utils import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitation reads /proc")

PACKAGE = Path(seqmill.__file__).parent
ABSENT = {
    signal: "SIGHUP SIGKILL SIGUSR1 SIGUSR2 SIGPIPE SIGALRM SIGSTOP SIGCHLD SIGQUIT alarm",
    os: "fork killpg setsid sysconf sched_getaffinity statvfs mkfifo pread fdatasync",
}
ABSENT_MODULES = ["resource", "fcntl", "pwd", "grp", "termios"]


@cache
def modules_with(pattern):
    paths = [path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text("utf-8"))]
    return {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p for p in paths}


class WindowsSys:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def files_in_use():
    """The files that this process has open or mapped."""
    used = set(re.findall(r" (/.*)", Path("/proc/self/maps").read_text()))
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            used.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return used


def refuse_if_in_use(path, dir_fd=None):
    name = os.path.realpath(path if dir_fd is None else f"/proc/self/fd/{dir_fd}/{path}")
    if any(used == name or used.startswith(f"{name}/") for used in files_in_use()):
        raise PermissionError(errno.EACCES, "The file is being used by a process", name)


@pytest.fixture
def windows(monkeypatch):
    """Imitate Windows for seqmill's own code. The libraries still know that they are on Linux."""
    replace, unlink, fsync = os.replace, os.unlink, os.fsync

    def strict_replace(source, target):
        refuse_if_in_use(source)
        refuse_if_in_use(target)
        if os.path.isdir(target):
            raise PermissionError(errno.EACCES, "Access is denied", target)
        replace(source, target)

    def strict_unlink(path, *, dir_fd=None):
        refuse_if_in_use(path, dir_fd)
        unlink(path, dir_fd=dir_fd)

    def strict_fsync(descriptor):
        if os.path.isdir(descriptor):
            raise PermissionError(errno.EACCES, "Access is denied")
        fsync(descriptor)

    for name in modules_with(r"sys\.platform"):
        monkeypatch.setattr(importlib.import_module(name), "sys", WindowsSys())
    for module, names in ABSENT.items():
        for name in names.split():
            monkeypatch.delattr(module, name)
    for name in ABSENT_MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(os, "replace", strict_replace)
    monkeypatch.setattr(os, "rename", strict_replace)
    monkeypatch.setattr(os, "unlink", strict_unlink)
    monkeypatch.setattr(os, "fsync", strict_fsync)
    monkeypatch.setattr(files, "_WINDOWS_PATIENCE_SECONDS", 0)


def test_every_module_that_uses_the_system_can_be_imported(windows):
    found = modules_with(rf"(?m)^(import|from) ({'|'.join(['os', 'signal', *ABSENT_MODULES])})\b")
    loaded = {name: runpy.run_path(path) for name, path in found.items()}
    assert loaded["seqmill.parallel.stopping"]["_STOP_SIGNALS"] == [signal.SIGINT, signal.SIGTERM]


@pytest.mark.parametrize("task", ["seq2seq", "rerank"])
def test_a_resumed_run_replaces_its_model_and_prunes_what_it_started_from(task, tmp_path, request):
    recipe = TOY_RECIPES[task](tmp_path) | {"train.steps": 2, "valid.every": 1}
    recipe |= {"checkpoint.every": 1, "checkpoint.keep": 1}
    on_linux = seqmill.train(recipe, {"out": tmp_path / "linux"}).path
    request.getfixturevalue("windows")
    seqmill.train(recipe, ONE_UPDATE)
    run = seqmill.train(recipe).path
    assert_same_run(run, on_linux)
    assert sorted(os.listdir(run)) == sorted(os.listdir(on_linux))
    assert os.listdir(run / "checkpoints") == ["step-2"]


def test_a_loaded_model_leaves_its_files_free_to_be_replaced(recipe, windows):
    run = seqmill.train(recipe).path
    model = seqmill.load(run)
    before = model.generate(["one two"])
    files.discard(run / "model")
    assert model.generate(["one two"]) == before


def test_commands_replace_their_outputs_and_leave_no_temporary_files(
    recipe, tmp_path, cli, windows
):
    empty, output = tmp_path / "empty", tmp_path / "output"
    empty.mkdir()
    output.touch()
    run = recipe["out"]
    for command in (
        ["train", *words(recipe), "checkpoint.every=3"],
        ["generate", run, "--input", recipe["data.valid.source"], "--output", output],
        ["average", run, "--last", 2, "--out", empty],
        ["report", run],
    ):
        result = cli(*command)
        assert result.status == 0, result.err
    assert output.read_bytes().count(b"\n") == 7
    assert (empty / "config.json").is_file()
    assert not list(tmp_path.rglob(".partial-*"))


def test_a_file_that_a_virus_scanner_has_open_is_waited_for(tmp_path, windows, monkeypatch):
    monkeypatch.setattr(files, "_WINDOWS_PATIENCE_SECONDS", 60)
    path = tmp_path / "file"
    path.write_text("old")
    with path.open() as scanned, files.atomic_write(path) as new:
        new.write_text("new")
        threading.Timer(0.1, scanned.close).start()
    assert path.read_text() == "new"


def test_several_processes_are_refused_before_anything_is_written(recipe, cli, windows):
    result = cli("train", *words(recipe), "parallel.processes=2")
    assert result.status == 2 and "only one process on Windows" in result.err
    assert not os.path.exists(recipe["out"])
