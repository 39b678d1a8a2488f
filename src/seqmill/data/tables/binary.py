"""Tables in Parquet and in workbooks, where a row's number stands for its line.

Their libraries are optional and are imported only on use, so their objects are typed as `Any`.
"""

from itertools import chain, islice
from typing import Any

from seqmill.data.tables.columns import (
    Columns,
    RawRows,
    ReadOptions,
    as_column,
    as_text,
    locate,
    quote,
)
from seqmill.data.tables.grid import HEAD_ROWS, Grid, choose_header, is_numbered, no_header_error
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.limits import RECORD_CHARACTERS, too_long
from seqmill.utils.text import Source, open_bytes

_ROWS_AT_ONCE = 64  # This is small, since a value that is stored once may be every row's.
_MAX_CELL_BYTES = 4 * RECORD_CHARACTERS  # UTF-8 takes up to four bytes for a character.


def read_parquet(path: Source, columns: Columns | None) -> RawRows:
    """Yield the rows of a Parquet file, with all its columns or those that supply `columns`."""
    pyarrow = require("pyarrow", f"{path}, as Parquet,", "parquet")
    parquet = require("pyarrow.parquet", f"{path}, as Parquet,", "parquet")
    try:
        with open_bytes(path) as stream:
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
            located = [locate(as_column(column), names) for column in (columns or {}).values()]
            if columns and all(located):
                wanted = {names[index] for parts in located for x in parts for index, _ in x}
                names = [name for name in names if name in wanted]
            _check_cell_sizes(file, names, path)
            number = 0
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
                names, is_large = tuple(batch.schema.names), batch.nbytes > RECORD_CHARACTERS
                for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    if is_large and any(len(str(cell)) > RECORD_CHARACTERS for cell in row):
                        raise InputError(f"{path}:{number}: {too_long('a cell')}")
                    yield number, names, row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise _damage_error(path, "Parquet file", error) from error


def _check_cell_sizes(file: Any, names: list[str], path: Source) -> None:
    """Raise if the footer shows a named column's cells to be too long, before decompressing any."""
    first_row = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            too_large = chunk.total_uncompressed_size > _MAX_CELL_BYTES * max(1, group.num_rows)
            if too_large and {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]} & {*names}:
                raise InputError(f"{path}:{first_row}: {too_long('a cell from here on')}")
        first_row += group.num_rows


def open_workbook(path: Source, columns: Columns, reading: ReadOptions) -> Grid:
    """Return the one sheet of a workbook that holds the table."""
    calamine = require("python_calamine", f"{path}, as a workbook,", "xlsx")
    try:
        with open_bytes(path) as stream:
            book = calamine.load_workbook(stream)
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except (calamine.CalamineError, OSError) as error:
        raise _damage_error(path, "workbook", error) from error
    grids, heads = {}, []
    for name, sheet in sheets.items():
        rows = enumerate(sheet.to_python(skip_empty_area=False), 1)
        texts = ((line, [as_text(value) for value in values]) for line, values in rows)
        lines = (row for row in texts if any(map(str.strip, row[1])))
        head = list(islice(lines, HEAD_ROWS))
        heads += head
        if head and is_numbered(columns):
            grids[name] = Grid(path, reading, None, chain(head, lines))
        elif found := choose_header(path, columns, [head], reading):
            _, (first_line, header) = found
            grids[name] = Grid(
                path, reading, header, chain((x for x in head if x[0] >= first_line), lines)
            )
    if len(grids) > 1:
        raise InputError(f"{path}: the sheets {quote(list(grids))} each hold a table; keep one")
    if heads and not grids:
        raise no_header_error(path, columns, heads, reading)
    return next(iter(grids.values()), Grid(path, reading, None, iter(())))


def _damage_error(path: Source, what: str, error: BaseException) -> InputError:
    """Return the error for a file that its library cannot read."""
    with open_bytes(path) as file:
        if file.read(24) == b"version https://git-lfs.":
            return InputError(f"{path} is a Git LFS pointer; `git lfs pull` fetches the file")
    reason = str(error).strip().partition("\n")[0]
    return InputError(f"{path} is not a whole {what}: {reason}")
