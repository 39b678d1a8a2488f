"""What the readers of tables share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from seqmill.utils.errors import InputError

Rows = Iterator[tuple[int, tuple[str, ...]]]  # The line on which each begins, and its cells.
Lines = Iterator[tuple[int, str]]
Columns = Mapping[str, str]  # From a field of the task to the file's name for it.


class Reading(NamedTuple):
    """The `data.*` keys that say how files were saved. What is None is found from each file."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quoted: bool | None = None


def plain(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


def place_of(name: str, header: Sequence[str], where: str) -> int | None:
    """The column that is spelt exactly so, or else the one that is spelt so plainly."""
    for same in (str, plain):
        places = [n for n, cell in enumerate(header) if same(cell) == same(name)]
        if places[1:]:
            raise InputError(f"{where}: has two columns called {name!r}; rename one")
        if places:
            return places[0]
    return None


def listed(names: Sequence[str]) -> str:
    shown = [repr(name if len(name) <= 30 else name[:27] + "...") for name in names[:8]]
    return ", ".join(shown) or "nothing"


def missing(name: str, field: str, found: Sequence[str], where: str) -> InputError:
    return InputError(
        f"{where}: has no field {name!r}, only {listed(found)}; "
        f"data.columns.{field} names the one to read"
    )
