"""Splitting a CSV or TSV file into cells, in one dialect or in each that it might have."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from seqmill.data.tables.columns import ReadOptions
from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS, too_long
from seqmill.utils.text import read_lines

DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "TAB", "|": "bar"}
_SAMPLE_ROWS = 30  # The dialect and the header are detected from this many rows.
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?')  # Excel puts this on a first line of its own.


class Dialect(NamedTuple):
    """The way in which a file separates and quotes its cells."""

    delimiter: str
    quoted: bool  # Whether quotation marks enclose cells, as in CSV. Otherwise they are text.
    spaced: bool = False  # Whether a space follows each delimiter.


RawRow = tuple[int, list[str]]  # The line on which a row begins, and all of its cells.
Samples = dict[Dialect, list[RawRow]]  # A file's first rows in each dialect, the likeliest first.


class _QuotingError(InputError):
    """The error for a file whose quotation marks are not valid in the dialect being tried."""


def sample_dialects(path: Path, reading: ReadOptions, is_csv: bool) -> Samples:
    """Read a file's first rows in each dialect that it may have, the likeliest first.

    `is_csv` says that the file is named as CSV. A sample stops at any row that is misquoted.
    """
    hint = _DELIMITER_HINT.match(next(read_lines(path, reading.encoding), ""))
    if reading.delimiter:
        delimiters = [reading.delimiter]
    elif hint:
        delimiters = [hint[1]]
    elif is_csv:
        delimiters = [",", ";", "\t", "|"]
    else:
        delimiters = ["\t", ",", ";", "|"]
    samples: Samples = {}
    for delimiter in delimiters:
        if reading.quoted is not None:
            quotings = [reading.quoted]
        elif is_csv or delimiter != "\t":
            quotings = [True]
        else:
            quotings = [False, True]
        for quoted in quotings:
            dialect = Dialect(delimiter, quoted)
            samples[dialect] = []
            with suppress(_QuotingError):
                for row in islice(read_raw_rows(path, reading.encoding, dialect), _SAMPLE_ROWS):
                    samples[dialect].append(row)
    return samples


def read_raw_rows(path: Path, encoding: str, dialect: Dialect) -> Iterator[RawRow]:
    """Yield every row that has any text, headers included, except Excel's `sep=` line."""
    lines = read_lines(path, encoding)
    if dialect.quoted:
        rows = _parse_quoted(path, lines, dialect)
    else:
        rows = enumerate((line.split(dialect.delimiter) for line in lines), 1)
    for line_number, cells in rows:
        if any(map(str.strip, cells)) and not (line_number == 1 and cells[0].startswith("sep=")):
            yield line_number, cells


def _parse_quoted(path: Path, lines: Iterable[str], dialect: Dialect) -> Iterator[RawRow]:
    """Parse lines as strict CSV, and raise if a row is misquoted or too long."""
    row_start = 1
    row_characters = 0

    def feed_lines() -> Iterator[str]:
        """Yield the lines to the CSV reader, and raise once a row has grown too long."""
        nonlocal row_characters
        for line in lines:
            row_characters += len(line)
            if row_characters > RECORD_CHARACTERS:
                raise _QuotingError(
                    f"{path}:{row_start}: {too_long('the row')}; is a quote unclosed?"
                )
            # A bare CR is text, but `csv` would take it for a line's end. It passes through as
            # NUL, which no text holds.
            yield line.removeprefix("\ufeff").replace("\r", "\0") + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), 2 * RECORD_CHARACTERS))
    reader = csv.reader(
        feed_lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True
    )
    try:
        for cells in reader:
            yield row_start, [cell.replace("\0", "\r") for cell in cells]
            row_start = reader.line_num + 1
            row_characters = 0
    except csv.Error:
        raise _QuotingError(
            f"{path}:{row_start}: a cell opens with a quotation mark and does not end with one; "
            "double the marks inside a cell, or if they are all text set data.quoted=false"
        ) from None
