"""Tables in JSON Lines, which has one object on each line."""

import json
from pathlib import Path

from seqmill.data.tables.columns import Columns, Lines, Rows, find_column, missing_column_error
from seqmill.utils.errors import InputError
from seqmill.utils.limits import NESTING
from seqmill.utils.text import read_lines

Record = dict[str, object]
# Numbers are text like any other cell, spelt as the file spells them. NaN is pandas' null.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant={"NaN": None}.get, strict=False
)


def numbered_lines(path: Path, encoding: str) -> Lines:
    """Return a file's non-blank lines, each with its line number."""
    lines = enumerate(read_lines(path, encoding), 1)
    return ((line_number, line) for line_number, line in lines if line.strip())


def read(path: Path, columns: Columns, encoding: str) -> Rows:
    """Yield the line number and the chosen fields of each object in a JSON Lines file."""
    for line_number, line in numbered_lines(path, encoding):
        where = f"{path}:{line_number}"
        record = parse_record(line, where)
        cells = tuple(read_cell(record, field, name, where) for field, name in columns.items())
        yield line_number, cells


def parse_record(line: str, where: str) -> Record:
    """Parse a line as one JSON object, or raise an error that begins with the location `where`."""
    if line.strip() == "[" or line.startswith(("[{", "[ {")):
        raise InputError(f"{where}: begins a JSON array; `jq -c '.[]'` makes JSON Lines of it")
    try:
        # Files that were concatenated keep their byte-order marks.
        record = _DECODER.decode(line.removeprefix("\ufeff"))
        # Counting brackets is cheap, and rules out nearly every line.
        too_deep = line.count("[") + line.count("{") > NESTING and _nesting_depth(record) > NESTING
    except RecursionError:
        too_deep = True
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON ({error.msg}); each line must be one whole object"
        ) from None
    if too_deep:
        raise InputError(f"{where}: is nested too deeply; the limit is {NESTING} levels")
    if not isinstance(record, dict):
        raise InputError(f"{where}: each line must be one JSON object")
    return record


def read_cell(record: Record, field: str, name: str, where: str) -> str:
    """Return the record's value for `name` as text, in which null is empty.

    `name` may be a dotted path into nested objects. Messages name the task's `field` that it
    supplies, and the location `where`.
    """
    value = record[name] if name in record else _look_up_path(record, field, name, where)
    if value is None:
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f"{where}: the field {name!r} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the field {name!r} holds half a surrogate pair") from None
    return value


def _look_up_path(record: Record, field: str, name: str, where: str) -> object:
    """Follow the dotted path `name` through a record, matching each key as a column name."""
    value: object = record
    for key in name.split("."):
        if not isinstance(value, dict):
            raise missing_column_error(name, field, list(record), where)
        index = find_column(key, list(value), where)
        if index is None:
            raise missing_column_error(name, field, list(record), where)
        value = list(value.values())[index]
    return value


def _nesting_depth(value: object) -> int:
    """Return how many levels of objects and arrays a JSON value has, without recursing."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth
