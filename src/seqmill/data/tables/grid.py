"""Tables of delimited text. Whatever separates the wanted names in the header is the delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from seqmill.data.tables.columns import (
    Columns,
    RawRows,
    ReadOptions,
    Selection,
    as_column,
    header_test,
    plain,
)
from seqmill.data.tables.delimited import Dialect
from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS
from seqmill.utils.messages import counted

HEAD_ROWS = 30  # The header is looked for in this many rows.
_TITLE_ROWS = 3  # In a table of one column, only this many rows above the header are its title.
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "TABs", "|": "bars"}
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\W*')  # Excel puts this on a first line of its own.
_NO_DELIMITER = "\ud800"  # No text holds this, so a file of one column is never split.


class Grid:
    """A table whose dialect and header have been found in its first lines, which are read once."""

    def __init__(
        self, name: str, lines: Iterator[str], columns: Columns, reading: ReadOptions
    ) -> None:
        """Read the first lines. A `reading.format` other than `csv` makes TABs the usual choice."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * RECORD_CHARACTERS))
        self._name, self._columns, self._reading = name, columns, reading
        first = next(lines, "")
        lines = chain([first], lines)
        if "\r" in first and not is_numbered(columns):  # Rows end with CR, and LF is within cells.
            lines = chain.from_iterable(line.split("\r") for line in lines)
        head, rows, characters = [], 0, 0
        for line in lines:
            head.append(line)
            rows += bool(line.strip(" \t,;|"))
            characters += len(line) + 1
            if rows == HEAD_ROWS or characters > 2**17:
                break
        delimiters = ",;\t|" if reading.format == "csv" else "\t,;|"
        if hint := _DELIMITER_HINT.fullmatch(head[0]):
            delimiters, head[0] = hint[1], ""
        dialects = [
            Dialect(x, reading.quoted is not False) for x in reading.delimiter or delimiters
        ]
        if reading.quoted is None and reading.format != "csv" and dialects[0].delimiter == "\t":
            dialects.insert(0, Dialect("\t", quoted=False))
        self._previews = {dialect: dialect.preview(head) for dialect in dialects}
        self.header: list[str] | None = None
        self._dialect, first_line = self._find_header() or (self._fitting_dialect(), 1)
        table = enumerate(chain(head[first_line - 1 :], lines), first_line)
        self.rows = self._dialect.split(
            name, table, reading
        )  # These are unchecked, and may be titles.

    def data_rows(self) -> RawRows:
        """Yield the rows that are not headers, and raise if one is not as wide as the first."""
        header = self.header or self._names_without_header()
        labels = [plain(name) for name in _trimmed(header)]
        spellings = {name.strip().casefold() for name in header}
        names: tuple[str, ...] = ()
        for line, cells in self.rows:
            if not names:
                first_line, width = line, len(labels or cells)
                names = tuple(header or map(str, range(1, width + 1)))[:width]
            if len(cells) != width and (len(cells) < width or len(_trimmed(cells)) > width):
                if self._reading.strict or len(_trimmed(cells)) > len(header or names):
                    raise self._width_error(line, cells, first_line, width)
                cells += [""] * (width - len(cells))
            # A header comes again wherever files were concatenated.
            if len(last := cells[width - 1]) < 2**10 and last.strip().casefold() in spellings:
                again = [plain(cell) for cell in cells[:width]]
                if cells[:width] == list(names) or (width > 1 and again == labels):
                    continue
                if width > 1 and sorted(again) == sorted(labels):
                    raise InputError(f"{self._name}:{line}: is the header again, in another order")
            yield line, names, cells

    def _find_header(self) -> tuple[Dialect, int] | None:
        """Set `header` to any row with the wanted names, and return its dialect and line."""
        if is_numbered(self._columns):
            return None
        names_columns = header_test(self._columns)
        # A title may be a column's name too, so a row with more names wins over an earlier one.
        candidates = [
            ((-_count_filled(cells), line, -len(cells)), dialect, line, cells)
            for dialect, rows in self._previews.items()
            for line, cells in rows
            if names_columns(cells)
        ]
        if not candidates:
            return None
        _, dialect, header_line, header = min(candidates, key=lambda candidate: candidate[0])
        wanted = Selection(self._columns, header).indices
        for count, (line, cells) in enumerate(self._previews[dialect]):
            if line == header_line or not self._reading.strict:
                break
            is_full = len(cells) >= len(_trimmed(header)) and all(cells[x].strip() for x in wanted)
            if is_full and (_count_filled(cells) > 1 or count >= _TITLE_ROWS):
                raise InputError(
                    f"{self._name}:{line}: is like a row, but is above the header of line "
                    f"{header_line}; move it{self._reading.keys.or_leniently('leave it out')}"
                )
        spaced = dialect.quoted and all(name[:1] == " " != name[-1] for name in header[1:])
        self.header = [name.lstrip(" ") for name in header] if spaced else header
        if dialect.quoted and len(header) == 1:
            return Dialect(_NO_DELIMITER, quoted=True), header_line
        is_padded = any(name.startswith(" ") for name in header)
        may_shift = not is_padded and dialect.delimiter in ",;" and len(header) - 1 not in wanted
        return dialect._replace(spaced=spaced, may_shift=may_shift), header_line

    def _fitting_dialect(self) -> Dialect:
        """Return the dialect that splits most rows evenly, and raise if that leaves a choice."""
        counts = {}
        for dialect, rows in self._previews.items():
            count = max(Counter(len(x) for _, x in rows if len(x) > 1).values(), default=0)
            counts[dialect] = count if 2 * count >= len(rows) else 0
        usual, most = next(iter(counts)), max(counts.values())
        best = [dialect for dialect, count in counts.items() if count == most]
        is_one_text = list(self._columns.values()) == ["1"]
        if not most or (usual.delimiter == "\t" and (counts[usual] or is_one_text)):
            return usual
        if len(best) > 1 and is_numbered(self._columns):
            choices = " or ".join(_DELIMITER_NAMES[dialect.delimiter] for dialect in best)
            key = self._reading.keys.delimiter
            raise InputError(f"{self._name}: its cells may be separated by {choices}; set {key}")
        return best[0]

    def _names_without_header(self) -> list[str]:
        """Return no names if the columns go by number, and otherwise raise, unless not `strict`."""
        columns, keys, rows = self._columns, self._reading.keys, self._previews[self._dialect]
        if is_numbered(columns) and rows and self._reading.strict and _is_header(rows[0][1]):
            raise InputError(
                f"{self._name}:{rows[0][0]}: is a header, but the columns are given by number; "
                f"give their names, or remove it{keys.or_leniently('read it as a row')}"
            )
        if is_numbered(columns) or not rows:
            return []
        if not self._reading.strict and all(as_column(y).names == (x,) for x, y in columns.items()):
            return list(columns)
        line, cells = max(rows, key=lambda row: _count_filled(row[1]))
        advice = ""
        if keys.columns:  # Numbers are suggested only if there is no other column, such as ids.
            numbers = " ".join(
                f"{keys.columns.format(field=x)}={n}" for n, x in enumerate(columns, 1)
            )
            numbers = numbers if len(columns) == len(cells) else f"from 1 to {len(cells)}"
            advice = f", or if this row is no header number them: {numbers}"
        if len(cells) == 1 and len(columns) > 1:
            advice = f"; set {keys.delimiter}, or give files of lines as .source and .target"
        raise Selection(columns, cells, keys).error(f"{self._name}:{line}", advice)

    def _width_error(self, line: int, cells: list[str], first_line: int, width: int) -> InputError:
        """Return the error for a row that has too few cells, or text beyond the last column."""
        count = counted(len(cells if len(cells) < width else _trimmed(cells)), "cell")
        advice = "a cell that holds a delimiter or a line break must be in quotation marks"
        if self._reading.format == "xlsx":
            advice = "give every column that has text a name"
        elif not self._dialect.quoted:
            advice += f", with {self._reading.keys.quoted}"
        if len(cells) < width:
            advice = f"complete it{self._reading.keys.or_leniently('add empty cells')}; {advice}"
        return InputError(
            f"{self._name}:{line}: has {count} where line {first_line} has {width}; {advice}"
        )


def is_numbered(columns: Columns) -> bool:
    """Return whether the columns are given by their positions, as in a table without a header."""
    names = (name for column in columns.values() for name in as_column(column).names)
    return all(isinstance(name, str) and name.replace(",", "").isdecimal() for name in names)


def _is_header(cells: list[str]) -> bool:
    """Return whether a row has the usual names of a pair's columns, or pandas' numbers for them."""
    names = list(map(plain, cells))
    return {"source", "target"} <= set(names) or names == ["", *map(str, range(len(names) - 1))]


def _trimmed(cells: list[str]) -> list[str]:
    """Return a row without the blank cells at its end."""
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _count_filled(cells: list[str]) -> int:
    """Return how many of a row's cells are not blank."""
    return sum(1 for cell in cells if cell.strip())
