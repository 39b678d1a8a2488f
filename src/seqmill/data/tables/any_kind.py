"""Which kind of table a file is, and its rows."""

from pathlib import Path
from typing import Literal

from seqmill.data.tables import delimited, json_lines, parquet
from seqmill.data.tables.columns import Columns, Reading, Rows
from seqmill.utils.errors import InputError
from seqmill.utils.text import COMPRESSED_SUFFIXES, PARQUET, read_lines

Kind = Literal["csv", "tsv", "json", "parquet"]
_BY_SUFFIX: dict[str, Kind] = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_BY_SUFFIX |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "json")


def read_table(path: Path, columns: Columns, reading: Reading) -> Rows:
    """The rows, less empty ones."""
    kind = kind_of(path, reading.encoding)
    if kind == "parquet":
        rows = parquet.read(path, columns)
    elif kind == "json":
        rows = json_lines.read(path, columns, reading.encoding)
    else:
        rows = delimited.read(path, columns, reading, is_csv=kind == "csv")
    return (row for row in rows if any(map(str.strip, row[1])))


def kind_of(path: Path, encoding: str) -> Kind | None:
    """By its name, or else by its beginning."""
    if kind := _BY_SUFFIX.get(_suffix(path)):
        return kind
    try:
        with path.open("rb") as file:
            if file.read(len(PARQUET)) == PARQUET:
                return "parquet"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    first = next(filter(str.strip, read_lines(path, encoding)), "").strip()
    return "json" if first.startswith("{") and first.endswith("}") else None


def is_table(path: Path, encoding: str) -> bool:
    """Whether a file is a table, where it might also be running text."""
    return _suffix(path) != ".txt" and kind_of(path, encoding) is not None


def names_in(path: Path, reading: Reading) -> list[str]:
    """What may be the names of a CSV or Parquet file's columns."""
    if kind_of(path, reading.encoding) == "parquet":
        return parquet.names_in(path)
    return delimited.names_in(path, reading)


def _suffix(path: Path) -> str:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return name.suffix.lower()
