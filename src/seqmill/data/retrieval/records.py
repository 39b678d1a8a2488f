"""Queries or documents with their ids, from a table, BEIR's JSON Lines or CEDR's data files."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal

from seqmill.data.tables.any_kind import detect_format, names_in, read_table
from seqmill.data.tables.columns import Lines, ReadOptions, Rows, plain
from seqmill.data.tables.json_lines import numbered_lines, parse_record, read_cell
from seqmill.utils.errors import InputError

RecordKind = Literal["query", "doc"]
Records = Iterator[tuple[int, str, list[str]]]  # Each is a line number, an id and its texts.
# The usual names of the two columns or fields, in order of preference.
_ID_COLUMNS = ("_id", "id", "doc_id", "docid", "docno", "pid", "query_id", "qid")
_TEXT_COLUMNS = ("text", "contents", "query", "passage", "body")


def read_records(path: Path, kind: RecordKind, encoding: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, the id and the whole text of each query or document of a file."""
    for number, name, texts in read_record_texts(path, kind, encoding):
        yield number, name, " ".join(filter(None, texts))


def read_record_texts(path: Path, kind: RecordKind, encoding: str) -> Records:
    """Yield the queries or the documents of a file in any format, with a title before its text."""
    rows = read_named_columns(path, encoding, (_ID_COLUMNS, _TEXT_COLUMNS), optional=["title"])
    records = _read_table_records(rows) if rows else _read_text_records(path, kind, encoding)
    for number, name, texts in records:
        if len(name.split()) != 1:
            raise InputError(f"{path}:{number}: the id {name[:40]!r} is not one word, as runs need")
        yield number, name.strip(), texts


def read_queries(
    paths: list[Path], encoding: str, query_ids: Collection[str] | None
) -> dict[str, str]:
    """Return the texts of the queries with these ids, or of all, and raise if an id has two."""
    queries: dict[str, str] = {}
    for path in paths:
        for number, name, text in read_records(path, "query", encoding):
            if (query_ids is None or name in query_ids) and queries.setdefault(name, text) != text:
                raise InputError(f"{path}:{number}: the query {name} has another text already")
    return queries


def read_named_columns(
    path: Path, encoding: str, required: Sequence[Sequence[str]], optional: Sequence[str] = ()
) -> Rows | None:
    """Return some columns of a CSV or Parquet file, or None if the file is of another kind.

    Each item of `required` lists the names that one column may have, in order of preference. Any
    `optional` columns that the file has come after those.
    """
    if detect_format(path, encoding) not in ("csv", "parquet"):
        return None
    reading = ReadOptions(encoding)
    header = set(map(plain, names_in(path, reading)))
    columns = []
    for names in required:
        present = [name for name in names if plain(name) in header]
        if not present:
            raise InputError(f"{path}: has no header with one of the columns {', '.join(names)}")
        columns.append(present[0])
    columns += [name for name in optional if name in header]
    return read_table(path, {name: name for name in columns}, reading)


def _read_table_records(rows: Rows) -> Records:
    """Yield the records of rows that hold an id, a text and perhaps a title."""
    for number, (name, text, *title) in rows:
        yield number, name, [*title, text]


def _read_text_records(path: Path, kind: RecordKind, encoding: str) -> Records:
    """Return the records of JSON Lines, a CEDR data file or a TSV, as its first line suggests."""
    later_lines = numbered_lines(path, encoding)
    first_line = next(later_lines, None)
    if first_line is None:
        raise InputError(f"{path} holds no {kind}")
    all_lines = chain([first_line], later_lines)
    number, text = first_line
    cells = [re.sub("[- ]", "_", cell.strip().casefold()) for cell in text.split("\t")]
    if detect_format(path, encoding) == "json":
        return _read_json_records(path, all_lines)
    if len(cells) > 2 and cells[0] in ("query", "doc") and cells[1] not in _ID_COLUMNS:
        return _read_cedr_records(path, all_lines, kind)
    if len(cells) == 1:
        raise InputError(f"{path}:{number}: expected an id, a TAB and a text")
    if all(cell.startswith('"') and cell.endswith('"') for cell in cells):
        raise InputError(f"{path}:{number}: the cells are quoted; name the file .csv to undo that")
    # A header names a column of ids, and has no cell of more than three words.
    if set(cells) & set(_ID_COLUMNS) and all(cell.count("_") < 3 for cell in cells):
        return _read_tsv_records(path, later_lines, cells)
    return _read_tsv_records(path, all_lines, None)


def _read_json_records(path: Path, lines: Lines) -> Records:
    """Yield the records of JSON Lines, whose objects hold an id, a text and perhaps a title."""
    for number, line in lines:
        where = f"{path}:{number}"
        record = parse_record(line, where)
        values = []
        for fields in (_ID_COLUMNS, _TEXT_COLUMNS):
            field = next((field for field in fields if field in record), None)
            if field is None:
                raise InputError(f"{where}: has none of the fields {', '.join(fields)}")
            values.append(read_cell(record, field, field, where))
        name, text = values
        title = read_cell(record, "title", "title", where) if "title" in record else ""
        yield number, name, [title, text]


def _read_cedr_records(path: Path, lines: Lines, kind: RecordKind) -> Records:
    """Yield the records of one kind from a CEDR data file, where each line begins with its kind."""
    for number, line in lines:
        line_kind, *cells = line.split("\t", 2)
        if line_kind not in ("query", "doc") or not cells:
            raise InputError(
                f"{path}:{number}: expected `query` or `doc`, an id and a text, with TABs"
            )
        if line_kind == kind:
            yield number, cells[0], cells[1:]


def _read_tsv_records(path: Path, lines: Lines, header: list[str] | None) -> Records:
    """Yield the records of a TSV file, whose id comes first unless a header says otherwise.

    A record's text is the header's title and text if it names a text, or else every other column.
    """
    names = header or ["id"]
    id_column = next(names.index(name) for name in _ID_COLUMNS if name in names)
    text_columns = [names.index(name) for name in _TEXT_COLUMNS if name in names][:1]
    if text_columns and "title" in names:
        text_columns.insert(0, names.index("title"))
    for number, line in lines:
        cells = line.split("\t")
        if len(cells) == 1 and len(line.split()) > 1:
            raise InputError(f"{path}:{number}: expected an id, a TAB and a text")
        if header and any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{path}:{number}: has more cells than the header; a TAB in text needs JSON Lines"
            )
        cells += [""] * (len(names) - len(cells))
        if text_columns:
            texts = [cells[column] for column in text_columns]
        else:
            texts = cells[:id_column] + cells[id_column + 1 :]
        yield number, cells[id_column], texts
