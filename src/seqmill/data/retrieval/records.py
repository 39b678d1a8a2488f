"""Queries or documents with their ids: TSV, BEIR's JSON Lines, or CEDR's data files."""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

from seqmill.data.tables import is_json, json_cell, json_records
from seqmill.errors import InputError
from seqmill.text import read_lines

Side = Literal["query", "doc"]
Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, str, str]]  # A line's number, an id and a text.
_IDS = ("_id", "id", "doc_id", "docid", "docno", "pid", "query_id", "qid")
_TEXTS = ("text", "contents", "query", "passage", "body")


def numbered_lines(path: Path, encoding: str) -> Lines:
    return (item for item in enumerate(read_lines(path, encoding), 1) if item[1].strip())


def read_records(path: Path, side: Side, encoding: str) -> Records:
    lines = numbered_lines(path, encoding)
    if (first := next(lines, None)) is None:
        raise InputError(f"{path} holds no {side}")
    cells = [cell.strip().casefold().replace("-", "_") for cell in first[1].split("\t")]
    if is_json(path, first[1]):
        records = _json(path, chain([first], lines))
    elif len(cells) > 2 and cells[0] in ("query", "doc") and cells[1] not in _IDS:
        records = _cedr(path, chain([first], lines), side)
    elif len(cells) == 1:
        raise InputError(f"{path}:{first[0]}: expected an id, a TAB and a text")
    elif all(cell.startswith('"') and cell.endswith('"') for cell in cells):
        raise InputError(
            f"{path}:{first[0]}: the cells are quoted; save it without, or as JSON Lines"
        )
    elif set(cells) & set(_IDS) and not any(" " in cell for cell in cells):
        records = _tsv(path, lines, cells)
    else:
        records = _tsv(path, chain([first], lines), None)
    for number, name, text in records:
        if len(name.split()) != 1:
            raise InputError(f"{path}:{number}: the id {name[:40]!r} is not one word, as runs need")
        yield number, name.strip(), text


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
    for number, record in json_records(path, lines):
        where, fields = f"{path}:{number}", []
        for names in (_IDS, _TEXTS):
            if (name := next((x for x in names if x in record), None)) is None:
                raise InputError(f"{where}: has none of the fields {', '.join(names)}")
            fields.append(json_cell(record, name, name, where))
        title = json_cell(record, "title", "title", where) if "title" in record else ""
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
