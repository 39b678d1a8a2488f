"""Tables in CSV and TSV. Whatever separates the header's names is the delimiter.

Where valid CSV could also be a slip, or a TSV could be quoted, `ReadOptions.quoted` must say.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from seqmill.data.tables.columns import Columns, Keys, Kind, ReadOptions, as_column, locate
from seqmill.data.tables.grid import (
    HEAD_ROWS,
    Grid,
    Line,
    choose_header,
    is_numbered,
    no_header_error,
)
from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS, too_long
from seqmill.utils.text import Source, read_lines

_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "TAB", "|": "bar"}
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\W*')  # Excel puts this on a first line of its own.
_HEAD_CHARACTERS = 2**17
# No text holds these two. One never splits a row, and the other takes a bare CR through `csv`.
_NO_DELIMITER, _CR = "\ud800", "\ud801"
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+("?)')
_Row = tuple[int, list[str], str]  # The line on which a row begins, its cells, and its whole text.


class _Dialect(NamedTuple):
    """The way in which a file separates and quotes its cells, by the names that `csv` has."""

    delimiter: str
    quoting: int
    skipinitialspace: bool = False


def open_text(path: Source, columns: Columns, reading: ReadOptions, kind: Kind | None) -> Grid:
    """Find a file's dialect and header in its first lines, which are read only once."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * RECORD_CHARACTERS))
    keys = reading.keys
    lines = read_lines(path, reading.encoding, keys.encoding)
    head = _take_head(lines)
    delimiters = [",", ";", "\t", "|"] if kind == "csv" else ["\t", ",", ";", "|"]
    if hint := _DELIMITER_HINT.fullmatch(head[0] if head else ""):
        delimiters, head[0] = [hint[1]], ""
    if reading.delimiter:
        delimiters = [reading.delimiter]
    dialects = [
        _Dialect(delimiter, csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
        for delimiter in delimiters
        for quoted in (False, True)
        if quoted == reading.quoted
        or (reading.quoted is None and (quoted or (delimiter == "\t" and kind != "csv")))
    ]
    heads = [_split_leniently(head, dialect) for dialect in dialects]
    header, first_line = None, 1
    if is_numbered(columns) or not heads[0]:
        dialect = _fitting_dialect(path, dict(zip(dialects, heads, strict=True)), columns, reading)
    elif found := choose_header(path, columns, heads, reading):
        index, (first_line, header) = found
        dialect = dialects[index]
        if len(header) == 1 and dialect.quoting != csv.QUOTE_NONE:
            dialect = dialect._replace(delimiter=_NO_DELIMITER)
        elif all(name[:1] == " " != name[-1] for name in header[1:]):
            dialect = dialect._replace(skipinitialspace=True)
            header = header[:1] + [name.lstrip(" ") for name in header[1:]]
    elif not reading.strict and all(as_column(x).names == (y,) for y, x in columns.items()):
        dialect = _fitting_dialect(path, dict(zip(dialects, heads, strict=True)), columns, reading)
        header = list(columns)
    else:
        widest = max(heads, key=lambda rows: (_even_rows(rows), len(rows[0][1]) if rows else 0))
        more = "" if _even_rows(widest) else f"; {keys.delimiter} names another delimiter"
        if list(columns) == ["source", "target"] and not _even_rows(widest):
            more += ", and files of one sentence a line are given as .source and .target"
        raise no_header_error(path, columns, widest, reading, more)

    table = enumerate(chain(head[first_line - 1 :], lines), first_line)
    name = _DELIMITER_NAMES.get(dialect.delimiter, repr(dialect.delimiter))
    if dialect.quoting == csv.QUOTE_NONE:
        advice = f"; if cells with {name}s or line breaks are in quotation marks, set {keys.quoted}"
        return Grid(path, reading, header, _split_plain(path, table, dialect, reading), advice)
    # A row can hide a cell too many only if it may leave off a last one that nobody reads.
    rivals = (x for column in columns.values() for x in locate(as_column(column), header or []))
    may_shift = header is not None and all(x < len(header) - 1 for x, _ in chain(*rivals))
    rows = _split_quoted(path, table, dialect, keys)
    if reading.strict and reading.quoted is None:
        rows = _refuse_slips(path, rows, dialect, keys, may_shift and not dialect.skipinitialspace)
    filled = ((line, x) for line, x, text in rows if any(map(str.strip, x)) or text == '""')
    advice = f"; a cell that holds a {name} must be in quotation marks"
    return Grid(path, reading, header, filled, advice)


def _take_head(lines: Iterator[str]) -> list[str]:
    """Return a file's first lines, among which its header is."""
    head: list[str] = []
    rows = characters = 0
    for line in lines:
        head.append(line)
        rows += bool(line.strip(" \t,;|"))
        characters += len(line) + 1
        if rows == HEAD_ROWS or (rows and characters > _HEAD_CHARACTERS):
            break
    return head


def _split_leniently(head: list[str], dialect: _Dialect) -> list[Line]:
    """Return the rows of a file's first lines that have any text, however they are quoted."""
    texts = (line[:_HEAD_CHARACTERS].replace("\r", " ") + "\n" for line in head)
    reader = csv.reader(texts, **dialect._asdict())
    rows, line = [], 1
    for cells in reader:
        if "".join(cells).strip():
            rows.append((line, cells))
        line = reader.line_num + 1
    return rows


def _even_rows(rows: list[Line]) -> int:
    """Return how many rows have the commonest width over 1, or 0 if that is under half of them."""
    count = max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)
    return count if 2 * count >= len(rows) else 0


def _fitting_dialect(
    path: Source, heads: dict[_Dialect, list[Line]], columns: Columns, reading: ReadOptions
) -> _Dialect:
    """Return the dialect that splits the most rows evenly, and raise if that leaves a choice."""
    counts = {dialect: _even_rows(rows) for dialect, rows in heads.items()}
    usual, most = next(iter(counts)), max(counts.values())
    if not most or (usual.delimiter == "\t" and (counts[usual] or list(columns.values()) == ["1"])):
        return usual
    best = [dialect for dialect, count in counts.items() if count == most]
    if len(best) > 1:
        choices = " or ".join(f"{_DELIMITER_NAMES[dialect.delimiter]}s" for dialect in best)
        key = reading.keys.delimiter
        raise InputError(f"{path}: its cells may be separated by {choices}; set {key}")
    return best[0]


def _split_plain(
    path: Source, lines: Iterable[tuple[int, str]], dialect: _Dialect, reading: ReadOptions
) -> Iterator[Line]:
    """Yield rows whose quotation marks are text, and raise if they may be a spreadsheet's."""
    for line, text in lines:
        cells = text.split(dialect.delimiter)
        if '"' in text and reading.quoted is None and reading.strict:
            # With one column, no wrong width would betray a quoted cell of several lines.
            matches = filter(None, map(_QUOTED_CELL.fullmatch, cells))
            if any(match[1] or len(cells) == 1 for match in matches):
                raise InputError(
                    f"{path}:{line}: a cell is in quotation marks; set {reading.keys.quoted} if a "
                    f"spreadsheet or pandas added them, or {reading.keys.unquoted} if they are text"
                )
        if any(map(str.strip, cells)):
            yield line, cells


def _split_quoted(
    path: Source, lines: Iterable[tuple[int, str]], dialect: _Dialect, keys: Keys
) -> Iterator[_Row]:
    """Yield the rows of strict CSV, and raise if one is misquoted or too long."""
    texts: list[str] = []  # These are the lines of the row that is being read.
    start = characters = 0

    def feed() -> Iterator[str]:
        """Yield the lines to the CSV reader, and raise once a row has grown too long."""
        nonlocal start, characters
        for line, text in lines:
            if not texts:
                start, characters = line, -1
            texts.append(text)
            characters += len(text) + 1
            if characters > RECORD_CHARACTERS:
                raise InputError(f"{path}:{start}: {too_long('the row')}; is a quote unclosed?")
            yield text.replace("\r", _CR) + "\n"

    try:
        for cells in csv.reader(feed(), strict=True, **dialect._asdict()):
            text = "\n".join(texts)
            texts.clear()
            yield start, [x.replace(_CR, "\r") for x in cells] if "\r" in text else cells, text
    except csv.Error:
        raise InputError(
            f"{path}:{start}: a cell opens with a quotation mark and does not end with one; "
            f"double the marks inside a cell, or if they are all text set {keys.unquoted}"
        ) from None


def _refuse_slips(
    path: Source, rows: Iterator[_Row], dialect: _Dialect, keys: Keys, may_shift: bool
) -> Iterator[_Row]:
    """Pass rows through, and raise if a stray quotation mark or comma would explain one as well.

    A cell whose lines look like rows is trusted if it is short, and the file has others like it.
    """
    delimiter = dialect.delimiter
    doubted_lines, doubted_start, trusted_lines = 0, 0, 0
    for row in rows:
        start, cells, text = row
        if "\n" in text:
            widths = [line.count(delimiter) + 1 for line in text.split("\n") if line.strip()]
            if len(cells) == 1 or widths.count(len(cells)) < 0.9 * len(widths):
                trusted_lines = 9
            elif len(widths) > doubted_lines:
                doubted_lines, doubted_start = len(widths), start
        elif not trusted_lines and (text.startswith('"') or delimiter + '"' in text):
            trusted_lines = 2
        is_spaced = may_shift and delimiter in ",;" and f"{delimiter} " in text
        if is_spaced and any(x[:1] == " " and x.strip() and delimiter + x in text for x in cells):
            raise InputError(
                f"{path}:{start}: a space follows a {_DELIMITER_NAMES[delimiter]}, which may be "
                f"part of a cell; put that cell in quotation marks, or else set {keys.quoted}"
            )
        yield row
    if doubted_lines > trusted_lines:
        raise InputError(
            f"{path}:{doubted_start}: a quotation mark opens a cell of {doubted_lines} lines that "
            f"look like rows; set {keys.unquoted} if the mark is text, or else {keys.quoted}"
        )
