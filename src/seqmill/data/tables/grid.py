"""Rows of cells, from delimited text or from a sheet: their header, and the width of each.

The header is the row near the top that holds the wanted names. Without one, columns go by number.
"""

from collections.abc import Iterator
from typing import NamedTuple

from seqmill.data.tables.columns import (
    Columns,
    RawRows,
    ReadOptions,
    as_column,
    locate,
    missing_error,
    missing_fields,
    plain,
)
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted
from seqmill.utils.text import Source

Line = tuple[int, list[str]]  # The line on which a row begins, and all of its cells.
HEAD_ROWS = 30  # The header is looked for in this many rows.
_TITLE_ROWS = 3  # In a table of one column, only this many rows above the header are its title.
_MAX_NAME_LENGTH = 60


class Grid(NamedTuple):
    """A table's rows from its header on, or from the first if it has no header."""

    path: Source
    reading: ReadOptions
    header: list[str] | None
    rows: Iterator[Line]
    advice: str = ""  # This follows the message that a row has the wrong number of cells.

    def data_rows(self) -> RawRows:
        """Yield the rows that are not headers, and raise if one is not as wide as the first."""
        names: tuple[str, ...] = ()
        labels = [plain(name) for name in _trimmed(self.header or [])]
        spellings = {name.strip().casefold() for name in self.header or []}
        for line, cells in self.rows:
            if not names:
                first_line, width = line, len(labels or cells)
                names = tuple(self.header or map(str, range(1, width + 1)))[:width]
                last = width - 1
            if len(cells) != width and (len(cells) < width or len(_trimmed(cells)) > width):
                if self.reading.strict or len(_trimmed(cells)) > len(self.header or names):
                    raise self._width_error(line, cells, first_line, width)
                cells += [""] * (width - len(cells))
            # A header comes again wherever files were concatenated.
            if len(cells[last]) < _MAX_NAME_LENGTH and cells[last].strip().casefold() in spellings:
                again = [plain(cell) for cell in cells[:width]]
                if cells[:width] == list(names) or (width > 1 and again == labels):
                    continue
                if width > 1 and sorted(again) == sorted(labels):
                    raise InputError(f"{self.path}:{line}: is the header again, in another order")
            yield line, names, cells

    def _width_error(self, line: int, cells: list[str], first_line: int, width: int) -> InputError:
        """Return the error for a row that has too few cells, or text beyond the last column."""
        count, advice = len(_trimmed(cells)), self.advice
        if len(cells) < width:
            count = len(cells)
            advice += self.reading.keys.or_leniently("take its last cells as empty")
        return InputError(
            f"{self.path}:{line}: has {counted(count, 'cell')} where line {first_line} has "
            f"{width}{advice}"
        )


def is_numbered(columns: Columns) -> bool:
    """Return whether the columns are given by their positions, as in a table without a header."""
    names = (name for column in columns.values() for name in as_column(column).names)
    return all(isinstance(name, str) and name.replace(",", "").isdecimal() for name in names)


def choose_header(
    path: Source, columns: Columns, heads: list[list[Line]], reading: ReadOptions
) -> tuple[int, Line] | None:
    """Return the header, and the index of the one of some readings of the first rows that has it.

    A title may be a column's name too, so a row with more names wins over an earlier one.
    """
    candidates = [
        (-_count_filled(cells), line, -len(cells), index, cells)
        for index, head in enumerate(heads)
        for line, cells in head
        if not missing_fields(columns, [cell for cell in cells if len(cell) < 2**10])
    ]
    if not candidates:
        return None
    _, header_line, _, index, header = min(candidates)
    required = [column for column in map(as_column, columns.values()) if not column.optional]
    wanted = [place for column in required for place, _ in locate(column, header)[0]]
    for count, (line, cells) in enumerate(row for row in heads[index] if row[0] < header_line):
        is_full = len(cells) >= len(_trimmed(header)) and all(cells[x].strip() for x in wanted)
        if reading.strict and is_full and (_count_filled(cells) > 1 or count >= _TITLE_ROWS):
            raise InputError(
                f"{path}:{line}: is like a row of the table, but is above the header of line "
                f"{header_line}; move it below{reading.keys.or_leniently('leave it out')}"
            )
    return index, (header_line, header)


def no_header_error(
    path: Source, columns: Columns, head: list[Line], reading: ReadOptions, more: str = ""
) -> InputError:
    """Return the error for a table whose first rows lack the columns, quoting the fullest row."""
    line, cells = max(head, key=lambda row: _count_filled(row[1]))
    if key := reading.keys.columns:
        numbers = [f"{key.format(field=field)}={n}" for n, field in enumerate(columns, 1)]
        # Numbers are suggested only if there is no other column, such as one of ids.
        example = " ".join(numbers) if len(numbers) == len(cells) else f"from 1 to {len(cells)}"
        more = f", or if this row is no header number them: {example}{more}"
    return missing_error(columns, cells, f"{path}:{line}", reading.keys, more)


def _trimmed(cells: list[str]) -> list[str]:
    """Return a row without the blank cells at its end."""
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _count_filled(cells: list[str]) -> int:
    """Return how many of a row's cells are not blank."""
    return sum(1 for cell in cells if cell.strip())
