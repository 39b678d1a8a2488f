"""Documents: running text with blank lines between them, or one to each row of a table."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from seqmill.data.corpus import Corpus, Row
from seqmill.data.matching import COMMON_LINE, Commonness, KeyedExample, text_key
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tables.any_kind import is_table, read_table
from seqmill.data.tables.columns import Rows
from seqmill.data.tables.given import place
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint

_NumberedLines = Iterable[tuple[int, str]]
_SENTENCES_PER_UNIT = 64  # A longer document is held out or deduplicated in passages.
_ROW_CHARACTERS = 2**16  # A longer document is tokenised in chunks, so any size fits in memory.
_LINE_STARTS = re.compile(r"(?<=\n)(?=[^\S\n]*\S)")  # Blank lines stay with the one before.
# A token that ends documents, where it does so. In the middle of a sentence it is only mentioned.
_END_OF_TEXT = re.compile(
    r"(?<![\w,] )(?<!`)(?<! [\"'(])(<\|end_?of_?text\|>)|(<\|end_?of_?text\|>)\s*$"
    r"|^(</s>|<eos>|<EOS>)\s*$"
)


@dataclass(frozen=True)
class Documents(Corpus):
    """A corpus of documents, each of which gives one or more rows of text and then a blank row."""

    one_per_line: bool  # Whether each line of running text is a document.
    sentences: bool  # Whether each line is a row. Otherwise rows keep their line breaks.

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files and of how they are divided into documents and sentences."""
        return fingerprint(super().fingerprint, self._are_tables, self.one_per_line, self.sentences)

    @property
    def example_noun(self) -> str:
        """The word for one example in messages."""
        return "line"

    @property
    def commonness(self) -> tuple[Commonness | None, Commonness | None]:
        """When a line is too common to identify a document. A passage never is."""
        return COMMON_LINE, None

    @cached_property
    def _are_tables(self) -> list[bool]:
        """Whether each part is a table, rather than running text."""
        return [is_table(path, self.reading) for (path,) in self.parts]

    def units(self) -> Iterator[list[Row]]:
        """Yield the rows of each document, or of each passage of a long one."""
        max_rows = _SENTENCES_PER_UNIT if self.sentences else 1
        unit: list[Row] = []
        for row in self:
            ends_document = not row.cells[0]
            if not ends_document and len(unit) >= max_rows:
                yield unit
                unit = []
            unit.append(row)
            if ends_document:
                yield unit
                unit = []
        if unit:
            yield unit

    def gap(self, unit: list[Row]) -> list[Row]:
        """Return a blank row, so that the text on either side is not read as one document."""
        return [unit[-1]._replace(cells=("",))]

    def keyed_units(self) -> Iterator[tuple[list[Row], list[KeyedExample]]]:
        """Yield each passage with its lines, whose two texts are the line and the whole passage."""
        for unit in self.units():
            lines = self._lines_of(unit)
            keys = [text_key(line.cells[0]) for line in lines]
            whole = keys[0] if len(keys) == 1 else text_key("".join(row.cells[0] for row in unit))
            yield (
                unit,
                [KeyedExample(x.line, key, whole) for x, key in zip(lines, keys, strict=True)],
            )

    def select(self, unit: list[Row], flags: Iterator[int]) -> list[Row]:
        """Take a flag for each line of a passage, and put a gap in place of those not set."""
        flagged_lines = [(next(flags), line) for line in self._lines_of(unit)]
        if all(flag for flag, _ in flagged_lines):
            return unit
        rows: list[Row] = []
        for is_kept, run in groupby(flagged_lines, itemgetter(0)):
            lines = [line for _, line in run]
            if not is_kept:
                rows += self.gap(unit)
            elif self.sentences:
                rows += lines
            else:
                rows.append(lines[0]._replace(cells=("".join(line.cells[0] for line in lines),)))
        ends_document = not unit[-1].cells[0]
        return [*rows, unit[-1]] if ends_document and is_kept else rows

    def _lines_of(self, unit: list[Row]) -> list[Row]:
        """Return a row for each line of a passage, with any line breaks that it has after it."""
        if self.sentences:
            return [row for row in unit if row.cells[0]]
        part, line_number, (text,) = unit[0]
        step = 0 if self._are_tables[part] else 1  # All of a cell is at its row's line.
        lines = _LINE_STARTS.split(text) if text else []
        return [Row(part, line_number + n * step, (line,)) for n, line in enumerate(lines)]

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Yield each document's sentences or chunks as numbered rows, and then a blank row."""
        for lines in self._separate(part[0], self._read_documents(part[0])):
            texts = lines if self.sentences else _join_into_chunks(lines)
            line_number = 0
            for line_number, text in texts:
                if text.strip():
                    yield line_number, (text,)
            yield line_number, ("",)

    def _read_documents(self, path: Path) -> Iterator[_NumberedLines]:
        """Yield the numbered lines of each document in a file. Consume each before the next."""
        if is_table(path, self.reading):
            for line_number, (text,) in self._refuse_ids(
                path, read_table(path, self.columns, self.reading)
            ):
                if text.strip():
                    yield [(line_number, line) for line in re.split("\r?\n", text)]
            return
        numbered_lines = enumerate(self.lines_of(path), 1)
        if self.reading.separator and not self.one_per_line:
            yield numbered_lines
            return
        for has_text, paragraph in groupby(numbered_lines, lambda item: bool(item[1].strip())):
            if not has_text:
                continue
            if self.one_per_line:
                yield from ([numbered_line] for numbered_line in paragraph)
            else:
                yield paragraph

    def _separate(self, path: Path, texts: Iterator[_NumberedLines]) -> Iterator[_NumberedLines]:
        """Yield the documents that the separator parts some texts into, or else those texts."""
        for lines in texts:
            if separator := self.reading.separator:
                for _, group in groupby(_number_documents(lines, separator), itemgetter(0)):
                    yield map(itemgetter(1), group)
            else:
                yield self._refuse_separators(path, lines) if self.reading.strict else lines

    def _refuse_separators(self, path: Path, lines: _NumberedLines) -> _NumberedLines:
        """Pass lines through, and raise at another tool's token for the end of a document."""
        for numbered in lines:
            if "<" in numbered[1] and (match := _END_OF_TEXT.search(numbered[1])):
                token = match[match.lastindex or 0]
                raise InputError(
                    f"{place(path, numbered[0])}: {token} would be learnt as text; set "
                    f"data.separator='{token}' if it ends a document"
                    + self.reading.keys.or_leniently("learn it")
                )
            yield numbered


def _number_documents(
    lines: _NumberedLines, separator: str
) -> Iterator[tuple[int, tuple[int, str]]]:
    """Yield each line with its document's number, without the white space around separators."""
    document = 0
    blanks: list[tuple[int, str]] | None = None  # This is None until a document has text.
    for line_number, line in lines:
        pieces = line.split(separator)
        for index, piece in enumerate(pieces):
            text = piece.rstrip() if index < len(pieces) - 1 else piece
            if index:
                document, blanks, text = document + 1, None, text.lstrip()
            if text.strip():
                yield from ((document, row) for row in (*(blanks or ()), (line_number, text)))
                blanks = []
            elif blanks is not None:
                blanks.append((line_number, text))


def _join_into_chunks(lines: _NumberedLines) -> _NumberedLines:
    """Join a document's lines into chunks of about `_ROW_CHARACTERS`, keeping the line breaks.

    Each chunk comes with the number of its first line.
    """
    chunk: list[str] = []
    first_line = 0
    characters = 0
    for line_number, line in lines:
        if characters > _ROW_CHARACTERS:
            yield first_line, "\n".join([*chunk, ""])
            chunk = []
            characters = 0
        if not chunk:
            first_line = line_number
        chunk.append(line)
        characters += len(line) + 1
    yield first_line, "\n".join(chunk)


class TokenizedDocuments:
    """A tokenised `Documents` corpus as one flat array of tokens, with offsets into it.

    Row i of the store is `tokens[rows[i]:rows[i + 1]]`, and document i is
    `tokens[documents[i]:documents[i + 1]]`.
    """

    def __init__(self, store: TokenStore) -> None:
        """Find where the documents begin, and raise if the store has no tokens."""
        (column,) = store.columns
        self.store = store
        self.tokens = column.tokens
        self.rows = column.ends
        # A blank row ends each document.
        self.documents: Ids = np.unique(np.append(self.rows[1:][column.lengths() == 0], 0))
        if len(self.tokens) == 0:
            raise InputError(
                f"{store.corpus.key}: the tokenizer finds no token in {store.where(0)}"
            )

    def document_of(self, offsets: Ids) -> Ids:
        """Return the index of the document that holds each token offset."""
        return self.documents.searchsorted(offsets, "right") - 1

    def row_of(self, offsets: Ids) -> Ids:
        """Return the index of the row that holds each token offset."""
        return self.rows.searchsorted(offsets, "right") - 1

    def row(self, offset: int) -> int:
        """Return the row that holds one token offset, or the last row if it is past the end."""
        return min(int(self.row_of(np.array([offset]))[0]), len(self.store.places) - 1)
