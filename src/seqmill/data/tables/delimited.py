"""CSV and TSV, as programs and spreadsheets save them.

The header is looked for among the first rows, and whatever parts its cells is the delimiter. A
file without one must have just one delimiter that gives every row the same number of cells.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from seqmill.data.tables.columns import Columns, Reading, Rows, listed, place_of, plain
from seqmill.errors import InputError
from seqmill.limits import RECORD_CHARACTERS, too_long
from seqmill.messages import counted, log
from seqmill.text import read_lines

Cells = Iterator[tuple[int, list[str]]]
_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "TAB", "|": "bar"}
_NO_DELIMITER = "\ud800"  # No text holds this.
_FIRST_ROWS = 30
_HINT = re.compile(r'"?sep=(.)"?')  # Excel's, on a first line of its own.
# How a spreadsheet writes a cell that has quotation marks.
_DOUBLED = re.compile(r'"(?:[^"]*"")+[^"]*"')


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool = False  # Whether a space follows each delimiter.


Beginnings = dict[Dialect, list[tuple[int, list[str]]]]


class Layout(NamedTuple):
    dialect: Dialect
    places: list[int]
    line: int  # Of the header, or else of the first row.
    cells: list[str]  # On that line.
    has_header: bool


def read(path: Path, columns: Columns, reading: Reading, csv: bool) -> Rows:
    """In a file that is not named `csv`, TABs part the cells unless a header shows otherwise."""
    beginnings = _beginnings(path, reading, csv)
    if not any(beginnings.values()) or not (csv or next(iter(beginnings.values()))):
        next(_cells(path, reading.encoding, next(iter(beginnings))), None)  # It may be misquoted.
        return
    layout = _by_header(path, columns, beginnings) or _headless(path, columns, beginnings, csv)
    dialect, places, first, header, has_header = layout
    doubtful = reading.quoted is None and not dialect.quoted
    for number, row in _cells(path, reading.encoding, dialect):
        # A header comes again where files were joined.
        if number < first or (has_header and [row[0].lstrip("\ufeff"), *row[1:]] == header):
            continue
        if len(row) <= max(places) or any(map(str.strip, row[len(header) :])):
            raise InputError(f"{path}:{number}: {_misfit(row, layout)}")
        cells = tuple(row[place] for place in places)
        if doubtful and any(cell[:1] == '"' and _DOUBLED.fullmatch(cell) for cell in cells):
            raise InputError(
                f"{path}:{number}: a cell's quotation marks are doubled, as a spreadsheet saves "
                "them; set data.quoted=true to undo that, or data.quoted=false to keep them as text"
            )
        yield number, cells


def names_in(path: Path, reading: Reading) -> list[str]:
    beginnings = _beginnings(path, reading, csv=True).values()
    return [cell for rows in beginnings for _, row in rows if row[1:] for cell in row]


def _beginnings(path: Path, reading: Reading, csv: bool) -> Beginnings:
    """The first rows in each dialect that the file may have, the likeliest first."""
    hint = _HINT.match(next(read_lines(path, reading.encoding), ""))
    delimiters = reading.delimiter or (hint[1] if hint else ",;\t|" if csv else "\t,;|")
    found: Beginnings = {}
    for delimiter in delimiters:
        usual = [True] if csv or delimiter != "\t" else [False, True]
        for quoted in usual if reading.quoted is None else [reading.quoted]:
            rows = found.setdefault(dialect := Dialect(delimiter, quoted), [])
            with suppress(_MisquotedError):
                rows += islice(_cells(path, reading.encoding, dialect), _FIRST_ROWS)
    return found


def _by_header(path: Path, columns: Columns, beginnings: Beginnings) -> Layout | None:
    names = {plain(name) for name in columns.values()}
    if all(map(str.isdecimal, names)):
        return None
    headers = [
        (number, row, dialect)
        for dialect, rows in beginnings.items()
        for number, row in rows
        if names <= {*map(plain, row)}
    ]
    if not headers:
        return None
    number, row, dialect = min(headers, key=lambda found: (found[0], -len(found[1])))
    filled = sum(map(bool, row))
    if above := [n for n, x in beginnings[dialect] if n < number and sum(map(bool, x)) >= filled]:
        log.warning(f"{path}:{above[0]}: is above the header of line {number}, and is left out")
    if len(row) == 1 and dialect.quoted:
        dialect = dialect._replace(delimiter=_NO_DELIMITER)
    elif dialect.quoted and _spaced([x for n, x in beginnings[dialect] if n >= number]):
        dialect, row = dialect._replace(spaced=True), [cell.lstrip(" ") for cell in row]
    places = [place_of(name, row, f"{path}:{number}") or 0 for name in columns.values()]
    return Layout(dialect, places, number, row, has_header=True)


def _headless(path: Path, columns: Columns, beginnings: Beginnings, csv: bool) -> Layout:
    dialect, names = next(iter(beginnings)), [*map(plain, columns.values())]
    if csv:
        even = [
            d for d, rows in beginnings.items() if {len(x) for _, x in rows} - {1} and _even(rows)
        ]
        if even[1:]:
            kinds = " or ".join(f"{_DELIMITERS[x.delimiter]}s" for x in even)
            raise InputError(f"{path}: its cells may be parted by {kinds}; set data.delimiter")
        dialect = even[0] if even else max(beginnings, key=lambda d: _width(beginnings[d]))
    number, cells = beginnings[dialect][0]
    if all(name.isdecimal() and 1 <= int(name) <= len(cells) for name in names):
        return Layout(dialect, [int(name) - 1 for name in names], number, cells, False)
    if names == [*columns] and len(cells) == len(names) and _is_prose(cells, names):
        return Layout(dialect, [*range(len(cells))], number, cells, False)
    if len(cells) == 1 < len(names) and _width(beginnings[dialect]) == 1:
        raise InputError(
            f"{path}:{number}: has no {_DELIMITERS.get(dialect.delimiter, 'delimiter')}, so it is "
            "not the first row of a table; set data.delimiter, or give files of one sentence a "
            "line as .source and .target"
        )
    number, cells = max(beginnings[dialect], key=lambda row: sum(map(bool, row[1])))
    keys = [f"data.columns.{field}" for field in columns]
    numbers = " ".join(f"{key}={place}" for place, key in enumerate(keys, 1))
    raise InputError(
        f"{path}:{number}: expected a header with {listed([*columns.values()])}, but found "
        f"{listed(cells)}; name the columns with {' and '.join(keys)}, "
        f"or for a file without a header number them: {numbers}"
    )


def _spaced(rows: list[list[str]]) -> bool:
    """Whether a header and its rows were typed with a space after each delimiter."""
    header = rows[0]
    return all(x[:1] == " " for row in rows for x in row[1:] if x) and header[-1][-1:] != " "


def _even(rows: list[tuple[int, list[str]]]) -> bool:
    return len({len(cells) for _, cells in rows}) == 1


def _width(rows: list[tuple[int, list[str]]]) -> int:
    """The number of cells that most rows have."""
    return sorted(len(cells) for _, cells in rows)[len(rows) // 2] if rows else 0


def _is_prose(cells: list[str], names: list[str]) -> bool:
    """Whether a first row is clearly an example, and not a header in other words."""
    filled = all(map(str.strip, cells)) and {*map(plain, cells)}.isdisjoint(names)
    return filled and any(len(cell.split()) > 3 for cell in cells)


def _misfit(row: list[str], layout: Layout) -> str:
    name = _DELIMITERS.get(layout.dialect.delimiter, repr(layout.dialect.delimiter))
    advice = f"a cell that holds a {name} must be in quotation marks"
    if not layout.dialect.quoted:
        advice = f"text with {name}s or line breaks needs JSON Lines, or if quoted data.quoted=true"
    cells = counted(len(row), f"{name}-separated cell")
    return f"has {cells} where line {layout.line} has {len(layout.cells)}; {advice}"


class _MisquotedError(InputError):
    pass


def _cells(path: Path, encoding: str, dialect: Dialect) -> Cells:
    """Rows that have any text."""
    lines = read_lines(path, encoding)
    plainly = enumerate((line.split(dialect.delimiter) for line in lines), 1)
    for number, row in _unquoted(path, lines, dialect) if dialect.quoted else plainly:
        if any(map(str.strip, row)) and not (number == 1 and row[0].startswith("sep=")):
            yield number, row


def _unquoted(path: Path, lines: Iterable[str], dialect: Dialect) -> Cells:
    first, size = 1, 0

    def given() -> Iterator[str]:
        """A bare CR is text, which `csv` would take for a line's end. No text has a NUL."""
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > RECORD_CHARACTERS:
                raise _MisquotedError(
                    f"{path}:{first}: {too_long('the row')}; is a quote unclosed?"
                )
            yield line.removeprefix("\ufeff").replace("\r", "\0") + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), 2 * RECORD_CHARACTERS))
    spaced, delimiter = dialect.spaced, dialect.delimiter
    reader = csv.reader(given(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for row in reader:
            yield first, [cell.replace("\0", "\r") for cell in row]
            first, size = reader.line_num + 1, 0
    except csv.Error:
        raise _MisquotedError(
            f"{path}:{first}: a cell opens with a quotation mark and does not end with one; "
            "double the marks inside a cell, or if they are all text set data.quoted=false"
        ) from None
