"""Detecting a table's file format, and reading its rows whatever that is."""

from pathlib import Path
from typing import Literal

from seqmill.data.tables import delimited, json_lines, parquet
from seqmill.data.tables.columns import Columns, ReadOptions, Rows
from seqmill.utils.errors import InputError
from seqmill.utils.text import COMPRESSED_SUFFIXES, PARQUET, read_lines

Kind = Literal["csv", "tsv", "json", "parquet"]
_KINDS_BY_SUFFIX: dict[str, Kind] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
}


def read_table(path: Path, columns: Columns, reading: ReadOptions) -> Rows:
    """Return a table's numbered rows, skipping those in which all the chosen cells are blank."""
    rows = read_every_row(path, columns, reading)
    return ((line_number, cells) for line_number, cells in rows if any(map(str.strip, cells)))


def read_every_row(path: Path, columns: Columns, reading: ReadOptions) -> Rows:
    """Return a table's numbered rows, blank ones included."""
    kind = detect_format(path, reading.encoding)
    if kind == "parquet":
        return parquet.read(path, columns)
    if kind == "json":
        return json_lines.read(path, columns, reading.encoding)
    return delimited.read(path, columns, reading, is_csv=kind == "csv")


def detect_format(path: Path, encoding: str) -> Kind | None:
    """Return a file's table format from its suffix or its first bytes, or None if neither says."""
    if kind := _KINDS_BY_SUFFIX.get(_format_suffix(path)):
        return kind
    try:
        with path.open("rb") as file:
            if file.read(len(PARQUET)) == PARQUET:
                return "parquet"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    first_line = next(filter(str.strip, read_lines(path, encoding)), "").strip()
    return "json" if first_line.startswith("{") and first_line.endswith("}") else None


def is_table(path: Path, encoding: str) -> bool:
    """Return whether a file is a table and not running text. A `.txt` file is never a table."""
    return _format_suffix(path) != ".txt" and detect_format(path, encoding) is not None


def names_in(path: Path, reading: ReadOptions) -> list[str]:
    """Return a Parquet file's column names, or every cell that could be in a CSV file's header."""
    if detect_format(path, reading.encoding) == "parquet":
        return parquet.column_names(path)
    return delimited.possible_column_names(path, reading)


def _format_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a compression suffix such as `.gz`."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()
