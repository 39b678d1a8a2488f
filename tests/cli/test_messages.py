"""Messages are safe to print, name the real path, and may go nowhere."""

import ctypes
import errno
import os
import sys

import pytest
from any_input import UNSAFE
from support import words

import seqmill
from seqmill.utils import memory
from seqmill.utils.escaping import as_markdown, quoted
from seqmill.utils.files import atomic_write, new_folder, scratch_folder
from seqmill.utils.messages import log

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\u202e\nerror: b"
ESCAPED = r"a\x1b]0;title\x07\x9b2J\r\u202e\nerror: b"
ORDINARY = "می\u200cخواهم क्\u200dष 👩\u200d🔬 ที่ עִבְרִית\u200f 中文\u3000e\u0301 [bold]x[/] \\d"


@pytest.mark.parametrize(("text", "shown"), [(HOSTILE, ESCAPED), (ORDINARY, ORDINARY)])
def test_a_name_or_a_value_is_escaped_only_where_a_terminal_would_obey_it(
    recipe, cli, capsys, text, shown
):
    for key in ("data.train.source", "optim.name", "valid.metric"):
        result = cli("train", *words(recipe | {key: text}))
        assert result.status == 2 and shown in result.err and result.err.count("\n") == 1
    assert not UNSAFE.search(cli("demo", text).err.replace("\n", ""))
    log.warning("%s is odd", text)
    assert capsys.readouterr().err == f"warning: {shown} is odd\n"
    assert str(seqmill.TrainingError(text)) == shown and quoted(text) == f"'{shown}'"


def test_a_title_in_markdown_is_displayed_as_it_was_given():
    from markdown_it import MarkdownIt  # rich depends on it.

    title = "<img src=x onerror=a> [a](b) *c* _d_ `e` &amp; ~~f~~ \\ #"
    _, inline, _ = MarkdownIt().enable("strikethrough").parse(f"# {as_markdown(title)}")
    assert [(token.type, token.content) for token in inline.children] == [("text", title)]
    assert as_markdown("en-de_v1.2 中文") == "en-de_v1.2 中文" and "\n" not in as_markdown("a\n# b")


@pytest.mark.parametrize("is_none", [True, False])
def test_training_needs_no_stderr(recipe, monkeypatch, capsys, is_none):
    with open(os.devnull, "w") as closed:
        pass
    monkeypatch.setattr(sys, "stderr", None if is_none else closed)
    assert seqmill.train(recipe | {"train.steps": 2}).finished and not capsys.readouterr().out


@pytest.mark.parametrize(
    "error",
    [
        lambda tmp_path: OSError(errno.ENOSPC, "No space left on device"),
        lambda tmp_path: OSError(errno.ENOSPC, "No space left on device", str(tmp_path / "a")),
        lambda tmp_path: Exception(f"I/O error: No space left on device (os error {errno.ENOSPC})"),
    ],
)
@pytest.mark.parametrize("writing", [atomic_write, new_folder])
def test_a_full_disk_is_blamed_on_the_real_path(tmp_path, writing, error):
    with pytest.raises(OSError) as failure, writing(tmp_path / "out") as hidden:
        raise error(hidden)
    assert (failure.value.errno, failure.value.filename) == (errno.ENOSPC, str(tmp_path / "out"))
    with pytest.raises(OSError) as failure, writing(tmp_path / "out"), scratch_folder() as scratch:
        raise OSError(errno.ENOSPC, "No space left on device")
    assert failure.value.filename == str(scratch.parent)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_output_is_named(trained, cli, monkeypatch):
    command = ("generate", trained["out"], "--input", trained["data.valid.source"], "--beam", 1)
    result = cli(*command, "--output", "/dev/full")
    assert result.status == 1 and "cannot write /dev/full: No space left" in result.err
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        result = cli(*command)
    assert result.status == 1 and "cannot write stdout: No space left" in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_only_the_command_line_tunes_the_allocator(recipe, cli, monkeypatch):
    calls = []

    class Libc:
        def __getattr__(self, name):
            return lambda *_: calls.append(name)

    monkeypatch.setattr(ctypes, "CDLL", lambda _: Libc())
    monkeypatch.setattr(memory, "_is_own_process", False)
    seqmill.load(seqmill.train(recipe | {"train.steps": 2}).path)
    assert "mallopt" not in calls
    cli("generate", recipe["out"], "--input", os.devnull)
    assert "mallopt" in calls
