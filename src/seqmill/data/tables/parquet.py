"""Tables in Parquet, where a row's number stands for its line.

pyarrow is optional and is imported only on use, so its objects are typed as `Any`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqmill.data.tables.columns import Columns, Rows, find_column, missing_column_error
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.limits import RECORD_CHARACTERS, too_long

_ROWS_AT_ONCE = 64  # This is small, since a value that is stored once may be every row's.
_MAX_CELL_BYTES = 4 * RECORD_CHARACTERS  # UTF-8 takes up to four bytes for a character.
_TEXT_TYPES = ("string", "large_string", "string_view", "null")


def column_names(path: Path) -> list[str]:
    """Return a Parquet file's column names, with `a.b` for a field of a struct."""
    with _open_parquet(path) as file:
        return list(_column_types(file))


def read(path: Path, columns: Columns) -> Rows:
    """Yield the number and the chosen cells of each row of a Parquet file."""
    with _open_parquet(path) as file:
        types = _column_types(file)
        names = [_resolve_column(types, field, name, path) for field, name in columns.items()]
        _check_cell_sizes(file, set(names), path)
        row_number = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(dict.fromkeys(names))):
            texts_by_column = [_read_texts(batch, name) for name in names]
            for row in zip(*texts_by_column, strict=True):
                row_number += 1
                if max(map(len, row)) > RECORD_CHARACTERS:
                    raise InputError(f"{path}:{row_number}: {too_long('a cell')}")
                yield row_number, row


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    """Open a `ParquetFile`, turning pyarrow's errors into an `InputError` while it is open."""
    pyarrow = require("pyarrow", f"{path}, as Parquet,", "parquet")
    parquet = require("pyarrow.parquet", f"{path}, as Parquet,", "parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} is not a whole Parquet file: {reason}") from error


def _column_types(file: Any) -> dict[str, Any]:
    """Return the Arrow type of each column by name, with `a.b` for a field of a struct."""
    types = {}
    pending_fields = list(file.schema_arrow)
    while pending_fields:
        field = pending_fields.pop(0)
        if str(field.type).startswith("struct"):
            pending_fields += field.flatten()
        else:
            types[field.name] = field.type
    return types


def _resolve_column(types: dict[str, Any], field: str, name: str, path: Path) -> str:
    """Return the file's spelling of the column `name`, and raise unless it holds text or integers.

    `types` comes from `_column_types`, and `field` is the task's field that the column supplies.
    """
    import pyarrow as pa

    names = list(types)
    index = find_column(name, names, str(path))
    if index is None:
        raise missing_column_error(name, field, names, str(path))
    exact_name = names[index]
    arrow_type = types[exact_name]
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    if not (pa.types.is_integer(arrow_type) or str(arrow_type) in _TEXT_TYPES):
        raise InputError(f"{path}: the column {exact_name!r} must be text, not {arrow_type}")
    return exact_name


def _check_cell_sizes(file: Any, names: set[str], path: Path) -> None:
    """Raise if the footer shows a named column's cells to be too long, before decompressing any."""
    first_row = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            too_large = chunk.total_uncompressed_size > _MAX_CELL_BYTES * max(1, group.num_rows)
            if too_large and chunk.path_in_schema in names:
                raise InputError(f"{path}:{first_row}: {too_long('a cell from here on')}")
        first_row += group.num_rows


def _read_texts(batch: Any, name: str) -> list[str]:
    """Return one column of a `RecordBatch` as text, in which null is empty."""
    if name in batch.schema.names:
        column = batch.column(name)
    else:
        column = batch.to_struct_array()
        for field_name in name.split("."):
            column = column.flatten()[column.type.get_field_index(field_name)]
    return ["" if cell is None else str(cell) for cell in column.to_pylist()]
