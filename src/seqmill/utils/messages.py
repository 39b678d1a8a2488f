"""Messages for the person at the keyboard. They go to stderr through the `seqmill` logger."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from seqmill.utils.errors import InputError


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each message, since the live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # A closed terminal or pipe is no reason to lose a run.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


log = logging.getLogger("seqmill")
log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False


@contextmanager
def quiet(wanted: bool = True) -> Iterator[None]:
    """Say nothing meanwhile."""
    level = log.level
    log.setLevel(logging.ERROR if wanted else level)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def concerning(kind: str, name: object) -> Iterator[None]:
    """Say which of several things each message and refusal is about. An only one has no name."""
    if not name:
        yield
        return

    def label(record: logging.LogRecord) -> bool:
        record.msg, record.args = f"{kind} {name}: {record.getMessage()}", ()
        return True

    log.filters.insert(0, label)  # So that the outermost comes first in the text.
    try:
        yield
    except InputError as error:
        error.args = (f"in {kind} {name}, {error}",)
        raise
    finally:
        log.removeFilter(label)


@cache
def warn_once(text: str) -> None:
    """For what each pass over a file would find again."""
    log.warning(text)


def counted(number: int, noun: str) -> str:
    """`1 line`, `2,000 lines`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], total: int) -> str:
    """`a, b, c and 9 more`, for the first `names` out of `total`."""
    rest = total - len(names)
    return ", ".join(names) + (f" and {rest:,} more" if rest else "")
