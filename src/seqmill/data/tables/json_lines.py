"""JSON Lines: one object a line."""

import json
from pathlib import Path

from seqmill.data.tables.columns import Columns, Lines, Rows, missing, place_of
from seqmill.utils.errors import InputError
from seqmill.utils.limits import NESTING
from seqmill.utils.text import read_lines

Record = dict[str, object]
# Numbers are text like any other cell, spelt as the file spells them. NaN is pandas' null.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant={"NaN": None}.get, strict=False
)


def numbered_lines(path: Path, encoding: str) -> Lines:
    """Those that are not blank."""
    return (item for item in enumerate(read_lines(path, encoding), 1) if item[1].strip())


def read(path: Path, columns: Columns, encoding: str) -> Rows:
    for number, line in numbered_lines(path, encoding):
        record = record_in(line, where := f"{path}:{number}")
        yield number, tuple(cell_of(record, *column, where) for column in columns.items())


def record_in(line: str, where: str) -> Record:
    if line.strip() == "[" or line.startswith(("[{", "[ {")):
        raise InputError(f"{where}: begins a JSON array; `jq -c '.[]'` makes JSON Lines of it")
    try:
        record = _DECODER.decode(line.removeprefix("\ufeff"))  # Joined files keep their marks.
        deep = line.count("[") + line.count("{") > NESTING and _depth(record) > NESTING
    except RecursionError:
        deep = True
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON ({error.msg}); each line must be one whole object"
        ) from None
    if deep:
        raise InputError(f"{where}: is nested too deeply; the limit is {NESTING} levels")
    if not isinstance(record, dict):
        raise InputError(f"{where}: each line must be one JSON object")
    return record


def cell_of(record: Record, field: str, name: str, where: str) -> str:
    value = record[name] if name in record else _find(record, field, name, where)
    if value is None or isinstance(value, bool):
        return "" if value is None else json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f"{where}: the field {name!r} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the field {name!r} holds half a surrogate pair") from None
    return value


def _find(record: Record, field: str, name: str, where: str) -> object:
    value: object = record
    for part in name.split("."):
        if not isinstance(value, dict) or (place := place_of(part, [*value], where)) is None:
            raise missing(name, field, [*record], where)
        value = [*value.values()][place]
    return value


def _depth(record: object) -> int:
    depth, level = 0, [record]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth
