"""Running with stdin, stdout or stderr closed, as some daemons and schedulers start a command."""

import os
import sys

from seqmill.utils.errors import InputError
from seqmill.utils.escaping import printable
from seqmill.utils.files import naming_full_disk


def fill_closed_streams() -> None:
    """Open the null device in place of each closed standard stream.

    The next file to be opened would otherwise take its descriptor, and get what libraries print.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode, encoding="utf-8", errors="replace")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def require_stdin() -> None:
    """Raise if the command was started with stdin closed, which is not an empty input."""
    if sys.__stdin__ is None:
        raise InputError("stdin is closed; name a file with --input")


def require_stdout(advice: str = "redirect it to a file") -> None:
    """Raise if the command was started with stdout closed, so that its result would be lost."""
    if sys.__stdout__ is None:
        raise InputError(f"stdout is closed, so the result would be lost; {advice}")


def print_result(text: str) -> None:
    """Print text for people on stdout, escaped, and raise at once if it cannot be written."""
    with naming_full_disk("stdout"):
        print(printable(text), flush=True)


def discard_unwritten() -> None:
    """Drop what stdout and stderr cannot take, or Python would exit with 120 and a complaint."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
