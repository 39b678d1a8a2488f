"""The documents that some candidates name, kept in a token store and found by their ids' hashes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from seqmill.data.corpus import Corpus, encode_cells
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.retrieval.runs import hashes_of
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tables.columns import Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.rng import Keys

_RECORDS_AT_ONCE = 4096
_LOOKUPS_AT_ONCE = 2**16  # This bounds the temporary arrays, for a run of any size.


def encode_texts(tokenizer: Tokenizer, texts: list[str], is_canonical: bool) -> list[list[int]]:
    """Tokenise texts as they are, or else in the Unicode form that the vocabulary knows."""
    return encode_cells(tokenizer, list(map(tokenizer.canonical, texts)) if is_canonical else texts)


@dataclass(frozen=True)
class DocumentTexts(Corpus):
    """The text of every document of a collection, to learn a vocabulary from."""

    files: RecordFiles

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files and of the choice of columns."""
        return fingerprint(super().fingerprint, dict(self.files.chosen))

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Yield the line number and the text of each document in one file."""
        for number, _, text, _ in self.files.records(part[0]):
            yield number, (text,)


@dataclass(frozen=True)
class WantedDocuments(DocumentTexts):
    """The documents of a collection whose ids have certain hashes.

    A row holds a text, the bytes of its id, and that id's hash as four 16-bit numbers. A token
    store can keep the last two as if they were tokens.
    """

    hashes: Keys  # These are sorted, and there is at least one.
    is_canonical: bool  # Whether texts get `Tokenizer.canonical`, as a model's inputs do.
    text_columns: ClassVar[int] = 1
    may_be_empty: ClassVar[bool] = True

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files and of the choice of documents."""
        choice = hashlib.sha256(self.hashes.data).hexdigest()
        return fingerprint(super().fingerprint, choice, self.is_canonical)

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        """Tokenise the column of texts, and leave the others, which are numbers already."""
        return encode_texts(tokenizer, cells, self.is_canonical) if column == 0 else cells

    def _read(self, part: tuple[Path, ...]) -> Any:
        """Yield each wanted document's text, its id, and its hash in 16-bit pieces."""
        records = self.files.records(part[0])
        while block := list(islice(records, _RECORDS_AT_ONCE)):
            hashes = hashes_of(name for _, name, _, _ in block)
            quarters = hashes.astype("<u8").view("<u2").reshape(-1, 4).tolist()
            is_chosen = self.hashes.take(self.hashes.searchsorted(hashes), mode="clip") == hashes
            for index in np.flatnonzero(is_chosen).tolist():
                number, name, text, _ = block[index]
                yield number, (text, name.encode(), quarters[index])


class Collection:
    """The tokenised documents of a `WantedDocuments`, each of which is known by its row."""

    def __init__(self, store: TokenStore) -> None:
        """Index the rows by their ids' hashes, and raise if one id has two texts."""
        self.store = store
        self._texts, self._names, quarters = store.columns
        hashes = quarters.tokens.astype("<u2", copy=False).view("<u8")
        self._rows_by_hash = np.argsort(hashes, kind="stable")
        self._sorted_hashes = hashes[self._rows_by_hash]
        repeats = np.flatnonzero(self._sorted_hashes[1:] == self._sorted_hashes[:-1])
        for index in repeats.tolist():
            first, second = self._rows_by_hash[index : index + 2]
            if not np.array_equal(self.tokens(first), self.tokens(second)):
                raise InputError(
                    f"{store.where(second, 0)}: the document {self.name(second)} has another text "
                    f"already, at {store.where(first, 0)}"
                )

    @property
    def total_tokens(self) -> int:
        """The number of tokens in all the documents."""
        return len(self._texts.tokens)

    def rows(self, hashes: Keys) -> NDArray[np.int32]:
        """Return the rows of the documents whose ids have these hashes, or -1 for an absent one."""
        rows = np.full(len(hashes), -1, np.int32)
        if len(self._sorted_hashes) == 0:
            return rows
        last = len(self._sorted_hashes) - 1
        for start in range(0, len(hashes), _LOOKUPS_AT_ONCE):
            block = slice(start, start + _LOOKUPS_AT_ONCE)
            indices = self._sorted_hashes.searchsorted(hashes[block]).clip(max=last)
            is_present = self._sorted_hashes[indices] == hashes[block]
            rows[block] = np.where(is_present, self._rows_by_hash[indices], -1)
        return rows

    def rows_longer_than(self, length: int) -> Ids:
        """Return the rows of the documents that have more tokens than this."""
        return np.flatnonzero(self._texts.lengths() > length)

    def lengths(self, rows: NDArray[np.integer]) -> Ids:
        """Return the number of tokens in the document of each of these rows."""
        return self._texts.ends[rows + 1] - self._texts.ends[rows]

    def tokens(self, row: int) -> NDArray[np.integer]:
        """Return the token ids of the document in this row."""
        return self._texts[row]

    def name(self, row: int) -> str:
        """Return the id that the user's files give to the document in this row."""
        return bytes(self._names[row].tolist()).decode()
