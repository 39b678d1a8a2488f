"""The types and the matching of column names that all the table readers share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from seqmill.utils.errors import InputError

Rows = Iterator[tuple[int, tuple[str, ...]]]  # The line on which each row begins, and its cells.
Lines = Iterator[tuple[int, str]]  # Each line's number, counted from 1, and its text.
Columns = Mapping[str, str]  # This maps each field of the task to the file's name for it.


class ReadOptions(NamedTuple):
    """The `data.*` keys that say how files were saved. What is None is detected from each file."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quoted: bool | None = None


def plain(name: str) -> str:
    """Normalise a column name, ignoring case, spaces, `_`, `-` and invisible characters."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


def find_column(name: str, header: Sequence[str], where: str) -> int | None:
    """Return the index of the column called `name`, or None; and raise if two match equally.

    An exact match wins over one that needs normalising. `where` locates the header in messages.
    """
    indices = [index for index, cell in enumerate(header) if cell == name]
    if not indices:
        indices = [index for index, cell in enumerate(header) if plain(cell) == plain(name)]
    if len(indices) > 1:
        raise InputError(f"{where}: has two columns called {name!r}; rename one")
    return indices[0] if indices else None


def format_names(names: Sequence[str]) -> str:
    """Quote the first few names for a message, shortening any that are long."""
    shown = [repr(name if len(name) <= 30 else name[:27] + "...") for name in names[:8]]
    return ", ".join(shown) or "nothing"


def missing_column_error(name: str, field: str, available: Sequence[str], where: str) -> InputError:
    """Return the error for a file that lacks the column `name`, which supplies a task's `field`."""
    return InputError(
        f"{where}: has no field {name!r}, only {format_names(available)}; "
        f"data.columns.{field} names the one to read"
    )
