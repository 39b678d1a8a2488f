"""Tables in CSV and TSV. Whatever separates the header's names is the delimiter.

Where valid CSV could also be a slip, or a TSV could be quoted, `ReadOptions.quoted` must say.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from seqmill.data.tables.columns import Columns, Kind, ReadOptions, as_column, locate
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
    elif found := choose_header(path, columns, heads):
        index, (first_line, header) = found
        dialect = dialects[index]
        if len(header) == 1 and dialect.quoting != csv.QUOTE_NONE:
            dialect = dialect._replace(delimiter=_NO_DELIMITER)
        elif all(name[:1] == " " != name[-1] for name in header[1:]):
            dialect = dialect._replace(skipinitialspace=True)
            header = header[:1] + [name.lstrip(" ") for name in header[1:]]
    else:
        widest = max(heads, key=lambda rows: (_even_rows(rows), len(rows[0][1]) if rows else 0))
        more = "" if _even_rows(widest) else f"; {keys.delimiter} names another delimiter"
        if kind in ("text", None) and keys.format:
            more += f"; {keys.format} names another format"
        raise no_header_error(path, columns, widest, reading, more)

    table = enumerate(chain(head[first_line - 1 :], lines), first_line)
    name = _DELIMITER_NAMES.get(dialect.delimiter, repr(dialect.delimiter))
    if dialect.quoting == csv.QUOTE_NONE:
        advice = f"; if cells with {name}s or line breaks are in quotation marks, set {keys.quoted}"
        return Grid(path, header, _split_plain(path, table, dialect, reading), advice)
    # A row can hide a cell too many only if it may leave off a last one that nobody reads.
    rivals = (x for column in columns.values() for x in locate(as_column(column), header or []))
    may_shift = header is not None and all(x < len(header) - 1 for x, _ in chain(*rivals))
    advice = f"; a cell that holds a {name} must be in quotation marks"
    return Grid(path, header, _split_quoted(path, table, dialect, reading, may_shift), advice)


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
        if reading.quoted is None and '"' in text:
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
    path: Source,
    lines: Iterable[tuple[int, str]],
    dialect: _Dialect,
    reading: ReadOptions,
    may_shift: bool,
) -> Iterator[Line]:
    """Yield the rows of strict CSV, and raise if one is misquoted, too long, or in doubt."""
    texts: list[str] = []  # These are the lines of the row that is being read.
    start = characters = 0

    def feed() -> Iterator[str]:
        """Yield the lines to the CSV reader, and raise once a row has grown too long."""
        nonlocal start, characters
        for line, text in lines:
            if not texts:
                start, characters = line, 0
            texts.append(text)
            characters += len(text) + (line > start)
            if characters > RECORD_CHARACTERS:
                raise InputError(f"{path}:{start}: {too_long('the row')}; is a quote unclosed?")
            yield text.replace("\r", _CR) + "\n"

    keys, delimiter, is_unsettled = reading.keys, dialect.delimiter, reading.quoted is None
    may_shift = may_shift and is_unsettled and not dialect.skipinitialspace and delimiter in ",;"
    doubt = None  # A cell of two lines that could be rows is trusted if the file quotes others.
    quotes_cells = False
    try:
        for cells in csv.reader(feed(), strict=True, **dialect._asdict()):
            text = "\n".join(texts)
            if len(texts) > 1 and is_unsettled and _could_be_rows(texts, delimiter, len(cells)):
                doubt = doubt or InputError(
                    f"{path}:{start}: a quotation mark opens a cell of {len(texts)} lines that "
                    f"look like rows; set {keys.unquoted} if it is text, or else {keys.quoted}"
                )
                if len(texts) > 2:
                    raise doubt
            elif not quotes_cells:
                quotes_cells = text.startswith('"') or delimiter + '"' in text
            if may_shift and any(
                x[:1] == " " and x.strip() and delimiter + x in text for x in cells
            ):
                raise InputError(
                    f"{path}:{start}: a space follows a {_DELIMITER_NAMES[delimiter]}, which may "
                    f"belong to a cell; put that cell in quotation marks, or else set {keys.quoted}"
                )
            if "\r" in text:
                cells = [cell.replace(_CR, "\r") for cell in cells]
            texts.clear()
            if text == '""' or any(map(str.strip, cells)):  # The first is one column's empty cell.
                yield start, cells
    except csv.Error:
        raise InputError(
            f"{path}:{start}: a cell opens with a quotation mark and does not end with one; "
            f"double the marks inside a cell, or if they are all text set {keys.unquoted}"
        ) from None
    if doubt and not quotes_cells:
        raise doubt


def _could_be_rows(texts: list[str], delimiter: str, width: int) -> bool:
    """Return whether nine in ten of a row's lines would be whole rows, but for quotation marks."""
    widths = [text.count(delimiter) + 1 for text in texts if text.strip()]
    return width > 1 and widths.count(width) >= 0.9 * len(widths)
