"""Named columns from TSV and JSON Lines files. Each reader yields (line number, cells)."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from seqmill.errors import InputError
from seqmill.text import COMPRESSED_SUFFIXES, read_lines

Rows = Iterator[tuple[int, tuple[str, ...]]]
Columns = Mapping[str, str]  # From a field of the task to the file's name for it.
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_table(path: Path, columns: Columns, encoding: str) -> Rows:
    """The rows of either kind of file, less blank lines. The name decides, else the first line."""
    numbered = enumerate(read_lines(path, encoding), 1)
    lines = ((number, line) for number, line in numbered if line.strip())
    first = next(lines, None)
    if first is None:
        return iter(())
    if is_json(path, first[1]):
        return _json_rows(path, chain([first], lines), columns)
    return _tsv_rows(path, first, lines, columns)


def is_json(path: Path, first_line: str) -> bool:
    return (suffix := _suffix(path)) in _JSON_SUFFIXES or (
        suffix != ".tsv" and _is_object(first_line)
    )


def is_table(path: Path, encoding: str) -> bool:
    """Whether a file is a table, where it might also be running text."""
    if _suffix(path) in (*_JSON_SUFFIXES, ".tsv"):
        return True
    first = next(filter(str.strip, read_lines(path, encoding)), "")
    return _suffix(path) != ".txt" and _is_object(first)


def _suffix(path: Path) -> str:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return name.suffix.lower()


def _is_object(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith("}")


def _json_rows(path: Path, lines: Iterator[tuple[int, str]], columns: Columns) -> Rows:
    for number, record in json_records(path, lines):
        where = f"{path}:{number}"
        yield number, tuple(json_cell(record, *column, where) for column in columns.items())


def json_records(
    path: Path, lines: Iterator[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in lines:
        try:
            # Numbers are text like any other cell, spelt as the file spells them.
            record = json.loads(line, parse_int=str, parse_float=str, strict=False)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply"
            raise InputError(
                f"{path}:{number}: not valid JSON ({reason}); each line must be one whole object"
            ) from None
        if not isinstance(record, dict):
            raise InputError(f"{path}:{number}: each line must be one JSON object")
        yield number, record


def json_cell(record: dict[str, object], field: str, name: str, where: str) -> str:
    value: object = record
    for part in [name] if name in record else name.split("."):
        if not isinstance(value, dict) or part not in value:
            raise InputError(
                f"{where}: has no field {name!r}, only {_listed(list(record))}; "
                f"data.columns.{field} names the one to read"
            )
        value = value[part]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{where}: the field {name!r} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the field {name!r} holds half a surrogate pair") from None
    return value


def _tsv_rows(
    path: Path, first: tuple[int, str], lines: Iterator[tuple[int, str]], columns: Columns
) -> Rows:
    """TABs separate cells and nothing is quoted, so a `"` is always text."""
    cells = first[1].split("\t")
    places, has_header = _locate(cells, columns, f"{path}:{first[0]}")
    for number, line in lines if has_header else chain([first], lines):
        row = line.split("\t")
        if len(row) <= max(places) or any(cell.strip() for cell in row[len(cells) :]):
            raise InputError(
                f"{path}:{number}: has {len(row)} TAB-separated cells where line {first[0]} has "
                f"{len(cells)}; text with TABs or line breaks needs JSON Lines"
            )
        if has_header and row == cells:
            continue  # The header again, where files were joined.
        yield number, tuple(row[place] for place in places)


def _locate(cells: list[str], columns: Columns, where: str) -> tuple[list[int], bool]:
    """The place of each column, and whether these first cells are a header."""
    header = [cell.strip().casefold() for cell in cells]
    names = [name.strip().casefold() for name in columns.values()]
    if all(name.isdecimal() and 1 <= int(name) <= len(cells) for name in names):
        return [int(name) - 1 for name in names], False
    if all(name in header for name in names):
        for name in names:
            if header.count(name) > 1:
                raise InputError(f"{where}: the header has two columns called {name!r}")
        return [header.index(name) for name in names], True
    if names == list(columns) and len(cells) == len(names) and _is_prose(header, names):
        return list(range(len(cells))), False
    if len(cells) == 1:
        raise InputError(
            f"{where}: has no TAB, so it is not the first row of a TSV file, and it is not JSON "
            "Lines; give files of one sentence a line as .source and .target"
        )
    if all(f'"{name}"' in header for name in names):
        raise InputError(
            f"{where}: the cells are in quotation marks, which a TSV file keeps as text; "
            "save it without quoting, or as JSON Lines"
        )
    keys = [f"data.columns.{field}" for field in columns]
    numbers = " ".join(f"{key}={place}" for place, key in enumerate(keys, 1))
    raise InputError(
        f"{where}: expected a header with {_listed(list(columns.values()))}, but found "
        f"{_listed(cells)}; name the columns with {' and '.join(keys)}, "
        f"or for a file without a header number them: {numbers}"
    )


def _is_prose(cells: list[str], names: list[str]) -> bool:
    """Whether a first row is clearly an example, and not a header in other words."""
    filled = all(cells) and set(cells).isdisjoint(names)
    return filled and any(len(cell.split()) > 3 for cell in cells)


def _listed(names: list[str]) -> str:
    shown = [repr(name if len(name) <= 30 else name[:27] + "...") for name in names[:8]]
    return ", ".join(shown) or "nothing"
