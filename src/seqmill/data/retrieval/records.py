"""Queries or documents with their ids, from a table, TREC's topics or CEDR's data files."""

import html
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from seqmill.data.retrieval import fields
from seqmill.data.retrieval.fields import DOCUMENT_IDS, PASSAGE_IDS, QUERY_IDS, Rows, has_digit
from seqmill.data.tables.any_kind import find_header, read_table
from seqmill.data.tables.columns import Column, ReadOptions, locate
from seqmill.data.tables.given import place
from seqmill.utils.errors import InputError
from seqmill.utils.text import read_lines

COLUMNS = {  # The usual names, by the keys of `data.columns`.
    "query_id": Column((QUERY_IDS, ("_id", "id"))),
    "query": Column(("query", "query_text", "text", "question", "contents", "title")),
    "doc_id": Column((PASSAGE_IDS, ("_id", "id", *DOCUMENT_IDS, "docno"))),
    "text": Column(("text", "contents", "content", "passage", "body", "abstract")),
}
_KEYS = {"query": ("query_id", "query"), "doc": ("doc_id", "text")}
# An editor may have trimmed the TAB before an empty text. Chinese text has no spaces either.
_LONE_ID = re.compile(r" *\w[!-~]* *$", re.ASCII)
_NUMBER = re.compile(r"<num>\s*(?:Number:\s*(?:0+(?=\d+[\s<]))?)?([^<]*)")  # Qrels have 051 as 51.
_TITLE = re.compile(r"<(?:\w\w-)?title>\s*(?:Topic:)?(.*?)(?=</?[\w-]+>|$)", re.DOTALL)


class RecordFiles(NamedTuple):
    """The files of a collection's queries or of its documents, and how to read them."""

    kind: Literal["query", "doc"]
    paths: list[Path]
    reading: ReadOptions = ReadOptions()
    chosen: Mapping[str, str] = {}  # The columns that the user named, by the keys of `COLUMNS`.

    def texts(self, wanted: Collection[str] | None = None) -> dict[str, str]:
        """Return the texts that have these ids, or all, and raise if an id has two."""
        texts: dict[str, str] = {}
        for path in self.paths:
            for number, name, text, _ in self.records(path):
                if (wanted is None or name in wanted) and texts.setdefault(name, text) != text:
                    raise InputError(
                        f"{place(path, number)}: the id {name} has another text already"
                    )
        return texts

    def records(self, path: Path) -> Iterator[tuple[int, str, str, list[str]]]:
        """Yield each record's line number, id and text, and the text's parts, a title first."""
        for number, (name, *parts) in self._rows(path):
            if self.kind == "query" and name.lstrip().startswith("#"):
                raise InputError(
                    f"{place(path, number)}: a run would take the id {name} for a comment"
                )
            yield (
                number,
                fields.checked_id(name, path, number),
                " ".join(filter(None, parts)),
                parts,
            )

    def _rows(self, path: Path) -> Rows:
        """Return each record's id and texts, by the chosen columns, a header or a fixed form."""
        lines = fields.first_lines(path, self.reading)
        if self.kind == "query" and holds_topics(lines):
            return _read_topics(path, self.reading)
        has_tabs = any("\t" in line for line in lines)
        reading = self.reading._replace(delimiter=None) if has_tabs else self.reading
        if reading.quoted is None and has_tabs and all(line[0] == '"' for line in lines):
            reading = reading._replace(quoted=True)  # No id has quotation marks of its own.
        id_key, text_key = keys = _KEYS[self.kind]
        chosen = {key: self.chosen[key] for key in keys if key in self.chosen}
        if any(name.replace(",", "").isdecimal() for name in chosen.values()):
            return read_table(path, {id_key: "1", text_key: "2"} | chosen, reading)
        columns: dict[str, str | Column] = {key: chosen.get(key, COLUMNS[key]) for key in keys}
        header = find_header(path, columns, reading)
        if header is None and not chosen:
            head, rows = fields.below_titles(fields.split_cells(path, reading))
            has_ids = not head or any(" " not in x[0].strip() or not x[1:] for x in head)
            if has_ids and not _has_other_header(head, COLUMNS[id_key]):
                return _read_headerless(path, rows, self.kind, has_tabs)
        if (
            self.kind == "doc"
            and id_key not in chosen
            and locate(Column(PASSAGE_IDS), header or [])
        ):
            columns[id_key] = Column(((*PASSAGE_IDS, "_id", "id"),))  # Any `docid` is its parent's.
        title = Column(("title",), optional=True)
        if (
            header
            and text_key not in chosen
            and locate(COLUMNS[text_key], header) != locate(title, header)
        ):
            columns = {id_key: columns[id_key], "title": title} | columns
        return read_table(path, columns, reading)


def holds_topics(first_lines: list[str]) -> bool:
    """Return whether a file that begins with these lines holds TREC's topics."""
    return any(line.startswith("<top>") for line in first_lines)


def _has_other_header(head: fields.Head, ids: Column) -> bool:
    """Return whether a first row names the ids, or is short and above ids that all have digits."""
    if not head or len(head[0]) == 1 or has_digit(head[0][0]):
        return False
    is_odd = max(map(len, head[0])) < 30 and {bool(has_digit(x[0])) for x in head[1:]} == {True}
    return is_odd or bool(locate(ids, head[0]))


def _read_headerless(path: Path, rows: Rows, kind: str, has_tabs: bool) -> Rows:
    """Yield rows of an id and a text, after CEDR's `query` or `doc`. Only TABs may add cells."""
    is_cedr = None
    for number, cells in rows:
        is_cedr = len(cells) > 2 and cells[0] in _KEYS if is_cedr is None else is_cedr
        is_lone_text = not cells[1:] and not _LONE_ID.match(cells[0])
        is_uneven = is_lone_text or (len(cells) > 2 and not has_tabs)
        if is_uneven or (is_cedr and not (cells[0] in _KEYS and cells[1:])):
            raise InputError(
                f"{place(path, number)}: expected {'`query` or `doc`, ' * is_cedr}an id, a TAB "
                "and a text, or a header with id and text"
            )
        if not is_cedr or cells[0] == kind:
            yield number, (cells[1], "\t".join(cells[2:])) if is_cedr else cells


def _read_topics(path: Path, reading: ReadOptions) -> Rows:
    """Yield the line, the number and the title of each of TREC's topics."""
    text = "\n".join(read_lines(path, reading.encoding, reading.keys.encoding))
    preamble, *topics = text.split("<top>")
    number = preamble.count("\n") + 1
    for topic in topics:
        names, titles = _NUMBER.findall(topic), _TITLE.findall(topic)
        if len(names) != 1 or len(titles) != 1:
            raise InputError(f"{path}:{number}: expected one <num> and one <title> in this <top>")
        yield number, (names[0], " ".join(html.unescape(titles[0]).split()))
        number += topic.count("\n")
