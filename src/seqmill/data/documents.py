"""Documents: running text with blank lines between them, or one to each row of a table."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from seqmill.data.corpus import Corpus, Row
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tables.any_kind import is_table, read_table
from seqmill.data.tables.columns import Rows
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.text import read_lines

Lines = Iterable[tuple[int, str]]
_UNIT_SENTENCES = 64
_ROW_CHARACTERS = 2**16  # A longer document is tokenised in parts, so that any size fits in memory.


@dataclass(frozen=True)
class Documents(Corpus):
    """Its rows are the parts of each document, and then a blank one."""

    one_a_line: bool  # In running text, whether each line is a document.
    sentences: bool  # Whether each line is a row. Otherwise rows keep their line breaks.

    @cached_property
    def fingerprint(self) -> str:
        tables = [is_table(path, self.reading.encoding) for (path,) in self.parts]
        return fingerprint(super().fingerprint, tables, self.one_a_line, self.sentences)

    def units(self) -> Iterator[list[Row]]:
        """A document, or a passage of a long one."""
        unit: list[Row] = []
        for row in self:
            if row.cells[0] and len(unit) >= (_UNIT_SENTENCES if self.sentences else 1):
                yield unit
                unit = []
            unit.append(row)
            if not row.cells[0]:
                yield unit
                unit = []
        if unit:
            yield unit

    def gap(self, unit: list[Row]) -> list[Row]:
        return [unit[-1]._replace(cells=("",))]

    def _read(self, part: tuple[Path, ...]) -> Rows:
        for lines in self._documents(part[0]):
            number = 0
            for number, text in lines if self.sentences else _joined(lines):
                if text.strip():
                    yield number, (text,)
            yield number, ("",)

    def _documents(self, path: Path) -> Iterator[Lines]:
        if is_table(path, self.reading.encoding):
            for number, (text,) in read_table(path, self.columns, self.reading):
                if text.strip():
                    yield [(number, line) for line in re.split("\r?\n", text)]
            return
        numbered = enumerate(read_lines(path, self.reading.encoding), 1)
        for has_text, lines in groupby(numbered, lambda item: bool(item[1].strip())):
            if has_text:
                yield from zip(lines) if self.one_a_line else [lines]  # noqa: B031


def _joined(lines: Lines) -> Lines:
    held, first, size = list[str](), 0, 0
    for number, line in lines:
        if size > _ROW_CHARACTERS:
            yield first, "\n".join([*held, ""])
            held, size = [], 0
        first = first if held else number
        held.append(line)
        size += len(line) + 1
    yield first, "\n".join(held)


class Texts:
    """A store of `Documents`, as one stream of tokens. Bounds include the end."""

    def __init__(self, store: TokenStore) -> None:
        (column,) = store.columns
        self.store, self.tokens, self.rows = store, column.tokens, column.ends
        self.documents: Ids = np.unique(np.append(self.rows[1:][column.lengths() == 0], 0))
        if not len(self.tokens):
            raise InputError(
                f"{store.corpus.key}: the tokenizer finds no token in {store.where(0)}"
            )

    def document_of(self, places: Ids) -> Ids:
        return self.documents.searchsorted(places, "right") - 1

    def row_of(self, places: Ids) -> Ids:
        return self.rows.searchsorted(places, "right") - 1

    def row(self, place: int) -> int:
        return min(int(self.row_of(np.array([place]))[0]), len(self.store.places) - 1)
