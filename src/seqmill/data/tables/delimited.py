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
from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS, too_long
from seqmill.utils.messages import counted, warn_once
from seqmill.utils.text import read_lines

Cells = Iterator[tuple[int, list[str]]]
_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "TAB", "|": "bar"}
_NO_DELIMITER = "\ud800"  # No text holds this.
_FIRST_ROWS, _LONGEST_NAME = 30, 30
_HINT = re.compile(r'"?sep=(.)"?')  # Excel's, on a first line of its own.
# How a spreadsheet writes a cell that has quotation marks.
_DOUBLED = re.compile(r'"(?:[^"]*+"")+[^"]*+"')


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


def read(path: Path, columns: Columns, reading: Reading, is_csv: bool) -> Rows:
    """In a file that is not named as CSV, TABs part the cells unless a header shows otherwise."""
    beginnings = _beginnings(path, reading, is_csv)
    if not any(beginnings.values()) or not (is_csv or next(iter(beginnings.values()))):
        next(_cells(path, reading.encoding, next(iter(beginnings))), None)  # It may be misquoted.
        return
    layout = _by_header(path, columns, beginnings) or _headless(path, columns, beginnings, is_csv)
    if not layout.has_header and not all(map(str.isdecimal, columns.values())):
        warn_once(f"{path} has no header, so its cells are taken for {listed([*columns])} in turn")
    rows = _body(path, _cells(path, reading.encoding, layout.dialect), layout)
    if layout.dialect.quoted:
        rows = _watched(path, rows, layout)
    elif reading.quoted is None:
        rows = _surely_unquoted(path, rows, layout)
    for number, row in rows:
        yield number, tuple(row[place] for place in layout.places)


def _body(path: Path, rows: Cells, layout: Layout) -> Cells:
    """Rows that fit the first. A header comes again where files were joined."""
    _, places, first, header, has_header = layout
    names, last = [plain(header[place]) for place in places], max(places)
    for number, row in rows:
        if number < first:
            continue
        if len(row) <= last or any(map(str.strip, row[len(header) :])):
            raise InputError(f"{path}:{number}: {_misfit(row, layout)}")
        if has_header and row == header:
            continue
        if has_header and places[1:] and len(row[last]) < _LONGEST_NAME:
            if (found := [plain(row[place]) for place in places]) == names:
                continue
            if sorted(found) == sorted(names):
                raise InputError(f"{path}:{number}: is the header again, in another order")
        yield number, row


def _watched(path: Path, rows: Cells, layout: Layout) -> Cells:
    """Warn of the first row of each kind that is valid CSV, and is often a slip."""
    delimiter, doubts = layout.dialect.delimiter, set[str]()
    named = max(n for n, cell in enumerate(layout.cells, 1) if cell.strip())
    for number, row in rows:
        doubt = None
        if layout.has_header and any(map(str.strip, row[named:])):
            doubt = "has text beyond the header's columns; is a cell's delimiter not in quotes?"
        elif layout.places[1:] and any("\n" in cell and delimiter in cell for cell in row):
            doubt = "has a cell of several lines; if they are rows, a quotation mark is astray"
        if doubt and doubt not in doubts:
            doubts.add(doubt)
            warn_once(f"{path}:{number}: {doubt}")
        yield number, row


def _surely_unquoted(path: Path, rows: Cells, layout: Layout) -> Cells:
    """In one column, a quoted cell of several lines would pass for several rows."""
    opened = None
    for number, row in rows:
        for cell in (row[place] for place in layout.places if '"' in row[place]):
            odd = len(layout.cells) == 1 and cell.count('"') % 2
            if _DOUBLED.fullmatch(cell) or (odd and opened and cell.endswith('"')):
                raise InputError(
                    f"{path}:{opened or number}: a cell seems to be quoted as a spreadsheet saves "
                    "it; set data.quoted=true to undo that, or data.quoted=false if it is text"
                )
            opened = number if odd and cell.startswith('"') else None
        yield number, row


def names_in(path: Path, reading: Reading) -> list[str]:
    beginnings = _beginnings(path, reading, is_csv=True).values()
    return [cell for rows in beginnings for _, row in rows if row[1:] for cell in row]


def _beginnings(path: Path, reading: Reading, is_csv: bool) -> Beginnings:
    """The first rows in each dialect that the file may have, the likeliest first."""
    hint = _HINT.match(next(read_lines(path, reading.encoding), ""))
    delimiters = reading.delimiter or (hint[1] if hint else ",;\t|" if is_csv else "\t,;|")
    found: Beginnings = {}
    for delimiter in delimiters:
        usual = [True] if is_csv or delimiter != "\t" else [False, True]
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

    def unlikeliness(found: tuple[int, list[str], Dialect]) -> tuple[bool, int, int, int]:
        """A title may be a column's name too, and is told by its other cells being empty."""
        number, row, dialect = found
        return len(row) < _width(beginnings[dialect]), -sum(map(bool, row)), number, -len(row)

    number, row, dialect = min(headers, key=unlikeliness)
    filled = sum(map(bool, row))
    if above := [n for n, x in beginnings[dialect] if n < number and sum(map(bool, x)) >= filled]:
        warn_once(f"{path}:{above[0]}: is above the header of line {number}, and is left out")
    if len(row) == 1 and dialect.quoted:
        dialect = dialect._replace(delimiter=_NO_DELIMITER)
    elif dialect.quoted and _spaced([x for n, x in beginnings[dialect] if n >= number]):
        dialect, row = dialect._replace(spaced=True), [cell.lstrip(" ") for cell in row]
    places = [place_of(name, row, f"{path}:{number}") or 0 for name in columns.values()]
    return Layout(dialect, places, number, row, has_header=True)


def _headless(path: Path, columns: Columns, beginnings: Beginnings, is_csv: bool) -> Layout:
    dialect, names = next(iter(beginnings)), [*map(plain, columns.values())]
    if is_csv:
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
    if all(map(str.isdecimal, names)):
        raise InputError(
            f"{path}:{number}: has {counted(len(cells), 'cell')}, and a number in data.columns is "
            "a column's place, from 1"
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
    header, cells = rows[0], [cell for row in rows[1:] for cell in row[1:] if cell]
    usual = 2 * sum(cell.startswith(" ") for cell in cells) > len(cells)
    return usual and all(cell.startswith(" ") and not cell.endswith(" ") for cell in header[1:])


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
    for number, row in _parsed(path, lines, dialect) if dialect.quoted else plainly:
        if any(map(str.strip, row)) and not (number == 1 and row[0].startswith("sep=")):
            yield number, row


def _parsed(path: Path, lines: Iterable[str], dialect: Dialect) -> Cells:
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
