"""Tables in CSV and TSV, as programs and spreadsheets save them.

The header is looked for among the first rows, and whatever separates its cells is the delimiter.
A file without one must have just one delimiter that gives every row the same number of cells.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seqmill.data.tables.columns import Columns, ReadOptions, Rows, find_column, format_names, plain
from seqmill.data.tables.dialects import (
    DELIMITER_NAMES,
    Dialect,
    RawRow,
    Samples,
    read_raw_rows,
    sample_dialects,
)
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, warn_once

_NO_DELIMITER = "\ud800"  # No text holds this, so a file of one column is never split.
_MAX_NAME_LENGTH = 30  # A cell this long is never taken for a name in a repeated header.
# A spreadsheet saves a cell that has quotation marks by doubling them and quoting the whole.
_SPREADSHEET_QUOTING = re.compile(r'"(?:[^"]*+"")+[^"]*+"')


class _TableFormat(NamedTuple):
    """A file's dialect, where its table begins, and which of its columns are to be read."""

    dialect: Dialect
    column_indices: list[int]  # The index of the cell that supplies each field of the task.
    first_line: int  # The line of the header, or else of the first row.
    first_cells: list[str]  # The cells on that line.
    has_header: bool


def read(path: Path, columns: Columns, reading: ReadOptions, is_csv: bool) -> Rows:
    """Yield the line number and the chosen cells of each row of a CSV or TSV file.

    `is_csv` says that the file is named as CSV. In any other, TABs separate the cells unless a
    header shows otherwise.
    """
    samples = sample_dialects(path, reading, is_csv)
    likeliest = next(iter(samples))
    has_rows = any(samples.values()) if is_csv else bool(samples[likeliest])
    if not has_rows:
        # The file is blank or its first row is misquoted, and reading that raises the error.
        next(read_raw_rows(path, reading.encoding, likeliest), None)
        return
    table = _detect_from_header(path, columns, samples)
    if table is None:
        table = _detect_without_header(path, columns, samples, is_csv)
        if not all(map(str.isdecimal, columns.values())):
            fields = format_names(list(columns))
            warn_once(f"{path} has no header, so its columns are read as {fields}, in that order")
    rows = _keep_data_rows(path, read_raw_rows(path, reading.encoding, table.dialect), table)
    if table.dialect.quoted:
        rows = _warn_of_likely_mistakes(path, rows, table)
    elif reading.quoted is None:
        rows = _refuse_quoted_cells(path, rows, table)
    for line_number, cells in rows:
        yield line_number, tuple(cells[index] for index in table.column_indices)


def possible_column_names(path: Path, reading: ReadOptions) -> list[str]:
    """Return the cells of a file's first rows, in every dialect that splits them into several."""
    names = []
    for sample in sample_dialects(path, reading, is_csv=True).values():
        for _, cells in sample:
            if len(cells) > 1:
                names += cells
    return names


def _keep_data_rows(path: Path, rows: Iterator[RawRow], table: _TableFormat) -> Iterator[RawRow]:
    """Yield the rows that are not titles or headers, and raise if one has the wrong width.

    A header comes again wherever files were concatenated.
    """
    _, indices, first_line, first_cells, has_header = table
    names = [plain(first_cells[index]) for index in indices]
    last_index = max(indices)
    for line_number, cells in rows:
        if line_number < first_line:
            continue
        if len(cells) <= last_index or any(map(str.strip, cells[len(first_cells) :])):
            raise InputError(f"{path}:{line_number}: {_describe_wrong_width(cells, table)}")
        if has_header and cells == first_cells:
            continue
        if has_header and len(indices) > 1 and len(cells[last_index]) < _MAX_NAME_LENGTH:
            cells_as_names = [plain(cells[index]) for index in indices]
            if cells_as_names == names:
                continue
            if sorted(cells_as_names) == sorted(names):
                raise InputError(f"{path}:{line_number}: is the header again, in another order")
        yield line_number, cells


def _describe_wrong_width(cells: list[str], table: _TableFormat) -> str:
    """Explain, for an error message, that a row has the wrong number of cells and what to do."""
    name = DELIMITER_NAMES.get(table.dialect.delimiter, repr(table.dialect.delimiter))
    if table.dialect.quoted:
        advice = f"a cell that holds a {name} must be in quotation marks"
    else:
        advice = f"text with {name}s or line breaks needs JSON Lines, or if quoted data.quoted=true"
    width = counted(len(cells), f"{name}-separated cell")
    return f"has {width} where line {table.first_line} has {len(table.first_cells)}; {advice}"


def _warn_of_likely_mistakes(
    path: Path, rows: Iterator[RawRow], table: _TableFormat
) -> Iterator[RawRow]:
    """Pass rows through, warning once of each pattern that is valid CSV but often a mistake."""
    delimiter = table.dialect.delimiter
    named_columns = max(number for number, cell in enumerate(table.first_cells, 1) if cell.strip())
    reads_several_columns = len(table.column_indices) > 1
    reported: set[str] = set()
    for line_number, cells in rows:
        warning = None
        if table.has_header and any(map(str.strip, cells[named_columns:])):
            warning = "has text beyond the header's columns; is a cell's delimiter not in quotes?"
        elif reads_several_columns and any("\n" in cell and delimiter in cell for cell in cells):
            warning = "has a cell of several lines; if they are rows, a quotation mark is misplaced"
        if warning and warning not in reported:
            reported.add(warning)
            warn_once(f"{path}:{line_number}: {warning}")
        yield line_number, cells


def _refuse_quoted_cells(
    path: Path, rows: Iterator[RawRow], table: _TableFormat
) -> Iterator[RawRow]:
    """Pass unquoted rows through, and raise if a cell looks as if a spreadsheet had quoted it.

    In a file of one column, a quoted cell of several lines would otherwise pass for several rows.
    """
    has_one_column = len(table.first_cells) == 1
    opening_line = None  # The line of a quotation mark that is still unclosed.
    for line_number, cells in rows:
        for index in table.column_indices:
            cell = cells[index]
            if '"' not in cell:
                continue
            is_unbalanced = has_one_column and cell.count('"') % 2 == 1
            closes_quote = is_unbalanced and opening_line is not None and cell.endswith('"')
            if _SPREADSHEET_QUOTING.fullmatch(cell) or closes_quote:
                raise InputError(
                    f"{path}:{opening_line or line_number}: a cell seems to be quoted as a "
                    "spreadsheet saves it; set data.quoted=true to undo that, or "
                    "data.quoted=false if it is text"
                )
            opening_line = line_number if is_unbalanced and cell.startswith('"') else None
        yield line_number, cells


def _detect_from_header(path: Path, columns: Columns, samples: Samples) -> _TableFormat | None:
    """Find the sampled row that names every column, and return the format that it implies.

    Returns None if no row does, or if the columns are given by number.
    """
    names = {plain(name) for name in columns.values()}
    if all(map(str.isdecimal, names)):
        return None
    candidates = [
        (line_number, cells, dialect)
        for dialect, sample in samples.items()
        for line_number, cells in sample
        if names <= set(map(plain, cells))
    ]
    if not candidates:
        return None

    def likeliest_first(candidate: tuple[int, list[str], Dialect]) -> tuple[bool, int, int, int]:
        """Return a sort key that prefers wide, well-filled and early header rows."""
        # A title may be a column's name too, and is told by its other cells being empty.
        line_number, cells, dialect = candidate
        is_narrow = len(cells) < _median_width(samples[dialect])
        return is_narrow, -_count_filled(cells), line_number, -len(cells)

    header_line, header, dialect = min(candidates, key=likeliest_first)
    sample = samples[dialect]
    _warn_of_data_above_header(path, sample, header_line, header)
    header_and_rows = [cells for line_number, cells in sample if line_number >= header_line]
    if dialect.quoted and len(header) == 1:
        dialect = dialect._replace(delimiter=_NO_DELIMITER)
    elif dialect.quoted and _has_space_after_delimiters(header_and_rows):
        dialect = dialect._replace(spaced=True)
        header = [cell.lstrip(" ") for cell in header]
    # Every name is in the header, so none of these is None.
    indices = [find_column(name, header, f"{path}:{header_line}") or 0 for name in columns.values()]
    return _TableFormat(dialect, indices, header_line, header, has_header=True)


def _warn_of_data_above_header(
    path: Path, sample: list[RawRow], header_line: int, header: list[str]
) -> None:
    """Warn of the first row above the header that has too many filled cells to be a title."""
    for line_number, cells in sample:
        if line_number < header_line and _count_filled(cells) >= _count_filled(header):
            warn_once(
                f"{path}:{line_number}: is above the header of line {header_line}, and is left out"
            )
            return


def _detect_without_header(
    path: Path, columns: Columns, samples: Samples, is_csv: bool
) -> _TableFormat:
    """Return the format of a file that has no header, or raise an error that says what to set.

    The columns must be given by number, or else the first row must clearly be an example that has
    one cell for each field.
    """
    dialect = _choose_csv_dialect(path, samples) if is_csv else next(iter(samples))
    sample = samples[dialect]
    names = [plain(name) for name in columns.values()]
    line_number, cells = sample[0]
    if all(name.isdecimal() and 1 <= int(name) <= len(cells) for name in names):
        indices = [int(name) - 1 for name in names]
        return _TableFormat(dialect, indices, line_number, cells, has_header=False)
    has_default_names = names == list(columns)
    if has_default_names and len(cells) == len(names) and _is_clearly_an_example(cells, names):
        return _TableFormat(dialect, list(range(len(cells))), line_number, cells, has_header=False)
    if len(cells) == 1 and len(names) > 1 and _median_width(sample) == 1:
        raise InputError(
            f"{path}:{line_number}: has no {DELIMITER_NAMES.get(dialect.delimiter, 'delimiter')}, "
            "so it is not the first row of a table; set data.delimiter, or give files of one "
            "sentence a line as .source and .target"
        )
    if all(map(str.isdecimal, names)):
        raise InputError(
            f"{path}:{line_number}: has {counted(len(cells), 'cell')}, and a number in "
            "data.columns is a column's position, counted from 1"
        )
    raise _missing_header_error(path, columns, sample)


def _choose_csv_dialect(path: Path, samples: Samples) -> Dialect:
    """Return the dialect that splits all sampled rows into equally many cells, or else the widest.

    Raises an error if several dialects split the rows equally.
    """
    consistent = []
    for dialect, sample in samples.items():
        widths = {len(cells) for _, cells in sample}
        if len(widths) == 1 and widths != {1}:
            consistent.append(dialect)
    if len(consistent) > 1:
        choices = " or ".join(f"{DELIMITER_NAMES[dialect.delimiter]}s" for dialect in consistent)
        raise InputError(f"{path}: its cells may be separated by {choices}; set data.delimiter")
    if consistent:
        return consistent[0]
    return max(samples, key=lambda dialect: _median_width(samples[dialect]))


def _missing_header_error(path: Path, columns: Columns, sample: list[RawRow]) -> InputError:
    """Return the error for a file whose header lacks the columns, quoting its fullest row."""
    line_number, cells = max(sample, key=lambda row: _count_filled(row[1]))
    keys = [f"data.columns.{field}" for field in columns]
    numbered_keys = " ".join(f"{key}={number}" for number, key in enumerate(keys, 1))
    return InputError(
        f"{path}:{line_number}: expected a header with {format_names(list(columns.values()))}, "
        f"but found {format_names(cells)}; name the columns with {' and '.join(keys)}, "
        f"or for a file without a header number them: {numbered_keys}"
    )


def _has_space_after_delimiters(header_and_rows: list[list[str]]) -> bool:
    """Return whether a header and most of its rows have a space typed after each delimiter."""
    header, *rows = header_and_rows
    later_cells = [cell for row in rows for cell in row[1:] if cell]
    rows_are_spaced = 2 * sum(cell.startswith(" ") for cell in later_cells) > len(later_cells)
    header_is_spaced = all(cell.startswith(" ") and not cell.endswith(" ") for cell in header[1:])
    return rows_are_spaced and header_is_spaced


def _is_clearly_an_example(cells: list[str], names: list[str]) -> bool:
    """Return whether a first row is prose, and not a header with other names than `names`."""
    if not all(map(str.strip, cells)) or any(plain(cell) in names for cell in cells):
        return False
    return any(len(cell.split()) > 3 for cell in cells)


def _median_width(sample: list[RawRow]) -> int:
    """Return the median number of cells in a row, or 0 if there are no rows."""
    widths = sorted(len(cells) for _, cells in sample)
    return widths[len(widths) // 2] if widths else 0


def _count_filled(cells: list[str]) -> int:
    """Return how many of a row's cells are not empty."""
    return sum(map(bool, cells))
