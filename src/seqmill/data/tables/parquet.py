"""Parquet. A row's number stands for its line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqmill.data.tables.columns import Columns, Rows, missing, place_of
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.limits import RECORD_CHARACTERS, too_long

_ROWS_AT_ONCE = 64  # Few, since a value that is stored once may be every row's.
_MOST_BYTES = 4 * RECORD_CHARACTERS


def names_in(path: Path) -> list[str]:
    with _opened(path) as file:
        return [*_leaves(file)]


def read(path: Path, columns: Columns) -> Rows:
    with _opened(path) as file:
        leaves, number = _leaves(file), 0
        names = [_name(leaves, *column, path) for column in columns.items()]
        _check_sizes(file, set(names), path)
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[*dict.fromkeys(names)]):
            cells = [_texts(batch, name) for name in names]
            for number, row in enumerate(zip(*cells, strict=True), number + 1):  # noqa: B020
                if max(map(len, row)) > RECORD_CHARACTERS:
                    raise InputError(f"{path}:{number}: {too_long('a cell')}")
                yield number, row


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow = require("pyarrow", f"{path}, as Parquet,", "parquet")
    library = require("pyarrow.parquet", f"{path}, as Parquet,", "parquet")
    try:
        with library.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} is not a whole Parquet file: {reason}") from error


def _leaves(file: Any) -> dict[str, Any]:
    """The type of each column, with `a.b` for a field of a structure."""
    leaves, fields = {}, [*file.schema_arrow]
    while fields:
        field = fields.pop(0)
        if str(field.type).startswith("struct"):
            fields += field.flatten()
        else:
            leaves[field.name] = field.type
    return leaves


def _name(leaves: dict[str, Any], field: str, wanted: str, path: Path) -> str:
    import pyarrow as pa

    if (place := place_of(wanted, [*leaves], str(path))) is None:
        raise missing(wanted, field, [*leaves], str(path))
    name, kind = [*leaves.items()][place]
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if not (
        pa.types.is_integer(kind) or str(kind) in ("string", "large_string", "string_view", "null")
    ):
        raise InputError(f"{path}: the column {name!r} must be text, not {kind}")
    return name


def _check_sizes(file: Any, names: set[str], path: Path) -> None:
    """From the footer, before anything is decompressed."""
    first = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            large = chunk.total_uncompressed_size > _MOST_BYTES * max(1, group.num_rows)
            if large and chunk.path_in_schema in names:
                raise InputError(f"{path}:{first}: {too_long('a cell from here on')}")
        first += group.num_rows


def _texts(batch: Any, name: str) -> list[str]:
    if name in batch.schema.names:
        column = batch.column(name)
    else:
        column = batch.to_struct_array()
        for part in name.split("."):
            column = column.flatten()[column.type.get_field_index(part)]
    return ["" if cell is None else str(cell) for cell in column.to_pylist()]
