"""Queries or documents with their ids: a table, BEIR's JSON Lines, or CEDR's data files."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal

from seqmill.data.tables.any_kind import kind_of, names_in, read_table
from seqmill.data.tables.columns import Lines, Reading, Rows, plain
from seqmill.data.tables.json_lines import cell_of, numbered_lines, record_in
from seqmill.utils.errors import InputError

Side = Literal["query", "doc"]
Records = Iterator[tuple[int, str, str]]  # A line's number, an id and a text.
_IDS = ("_id", "id", "doc_id", "docid", "docno", "pid", "query_id", "qid")
_TEXTS = ("text", "contents", "query", "passage", "body")


def named_rows(
    path: Path, encoding: str, needed: Sequence[Sequence[str]], optional: Sequence[str] = ()
) -> Rows | None:
    """Of CSV or Parquet: for each of `needed`, the first column that has one of those names."""
    if kind_of(path, encoding) not in ("csv", "parquet"):
        return None
    reading, chosen = Reading(encoding), []
    found = {*map(plain, names_in(path, reading))}
    for names in needed:
        if not (present := [name for name in names if plain(name) in found]):
            raise InputError(f"{path}: has no header with one of the columns {', '.join(names)}")
        chosen.append(present[0])
    chosen += [name for name in optional if name in found]
    return read_table(path, {name: name for name in chosen}, reading)


def read_records(path: Path, side: Side, encoding: str) -> Records:
    if rows := named_rows(path, encoding, (_IDS, _TEXTS), ["title"]):
        records = ((n, name, " ".join(filter(None, texts[::-1]))) for n, (name, *texts) in rows)
    else:
        records = _in_lines(path, side, encoding)  # type: ignore[assignment]
    for number, name, text in records:
        if len(name.split()) != 1:
            raise InputError(f"{path}:{number}: the id {name[:40]!r} is not one word, as runs need")
        yield number, name.strip(), text


def _in_lines(path: Path, side: Side, encoding: str) -> Records:
    lines = numbered_lines(path, encoding)
    if (first := next(lines, None)) is None:
        raise InputError(f"{path} holds no {side}")
    cells = [re.sub("[- ]", "_", cell.strip().casefold()) for cell in first[1].split("\t")]
    if kind_of(path, encoding) == "json":
        return _json(path, chain([first], lines))
    if len(cells) > 2 and cells[0] in ("query", "doc") and cells[1] not in _IDS:
        return _cedr(path, chain([first], lines), side)
    if len(cells) == 1:
        raise InputError(f"{path}:{first[0]}: expected an id, a TAB and a text")
    if all(cell.startswith('"') and cell.endswith('"') for cell in cells):
        raise InputError(
            f"{path}:{first[0]}: the cells are quoted; name the file .csv to undo that"
        )
    if set(cells) & set(_IDS) and all(cell.count("_") < 3 for cell in cells):
        return _tsv(path, lines, cells)
    return _tsv(path, chain([first], lines), None)


def read_queries(
    paths: list[Path], encoding: str, wanted: Collection[str] | None
) -> dict[str, str]:
    queries: dict[str, str] = {}
    for path in paths:
        for number, name, text in read_records(path, "query", encoding):
            if (wanted is None or name in wanted) and queries.setdefault(name, text) != text:
                raise InputError(f"{path}:{number}: the query {name} has another text already")
    return queries


def _json(path: Path, lines: Lines) -> Records:
    for number, line in lines:
        record, fields = record_in(line, where := f"{path}:{number}"), []
        for names in (_IDS, _TEXTS):
            if (name := next((x for x in names if x in record), None)) is None:
                raise InputError(f"{where}: has none of the fields {', '.join(names)}")
            fields.append(cell_of(record, name, name, where))
        title = cell_of(record, "title", "title", where) if "title" in record else ""
        yield number, fields[0], " ".join(filter(None, (title, fields[1])))


def _cedr(path: Path, lines: Lines, side: Side) -> Records:
    for number, line in lines:
        kind, *cells = line.split("\t", 2)
        if kind not in ("query", "doc") or not cells:
            raise InputError(
                f"{path}:{number}: expected `query` or `doc`, an id and a text, with TABs"
            )
        if kind == side:
            yield number, cells[0], "".join(cells[1:])


def _tsv(path: Path, lines: Lines, header: list[str] | None) -> Records:
    """The text is a header's title and text, if it names one; or else every other column."""
    names = header or ["id"]
    place = next(names.index(name) for name in _IDS if name in names)
    texts = [names.index(name) for name in _TEXTS if name in names][:1]
    texts = [names.index("title"), *texts] if texts and "title" in names else texts
    for number, line in lines:
        cells = line.split("\t")
        if len(cells) == 1 and len(line.split()) > 1:
            raise InputError(f"{path}:{number}: expected an id, a TAB and a text")
        if header and any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{path}:{number}: has more cells than the header; a TAB in text needs JSON Lines"
            )
        cells += [""] * (len(names) - len(cells))
        chosen = [cells[n] for n in texts] or cells[:place] + cells[place + 1 :]
        yield number, cells[place], " ".join(filter(None, chosen))
