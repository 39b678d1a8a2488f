"""The documents that some candidates name, in the token store, and found by their ids' hashes."""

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
from seqmill.data.retrieval.records import read_records
from seqmill.data.retrieval.runs import hashes_of
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tables.columns import Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.rng import Keys

_RECORDS_AT_ONCE = 4096


@dataclass(frozen=True)
class DocumentTexts(Corpus):
    """Every document's text, to learn a vocabulary from."""

    def _read(self, part: tuple[Path, ...]) -> Rows:
        return (
            (number, (text,))
            for number, _, text in read_records(part[0], "doc", self.reading.encoding)
        )


@dataclass(frozen=True)
class WantedDocuments(Corpus):
    """A row is a text, the bytes of its id, and that id's hash in four parts."""

    wanted: Keys  # Sorted, and not empty.
    text_columns: ClassVar[int] = 1
    may_be_empty: ClassVar[bool] = True

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint, hashlib.sha256(self.wanted.data).hexdigest())

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        return cells if column else encode_cells(tokenizer, cells)

    def _read(self, part: tuple[Path, ...]) -> Any:
        records = read_records(part[0], "doc", self.reading.encoding)
        while block := list(islice(records, _RECORDS_AT_ONCE)):
            hashes = hashes_of(name for _, name, _ in block)
            parts = hashes.astype("<u8").view("<u2").reshape(-1, 4).tolist()
            found = self.wanted.take(self.wanted.searchsorted(hashes), mode="clip") == hashes
            for place in np.flatnonzero(found).tolist():
                number, name, text = block[place]
                yield number, (text, name.encode(), parts[place])


class Collection:
    def __init__(self, store: TokenStore) -> None:
        self.store = store
        self._texts, self._names, parts = store.columns
        self._hashes = parts.tokens.astype("<u2", copy=False).view("<u8")
        self._order = np.argsort(self._hashes, kind="stable")
        self._sorted = self._hashes[self._order]
        for place in np.flatnonzero(self._sorted[1:] == self._sorted[:-1]).tolist():
            first, second = self._order[place : place + 2]
            if not np.array_equal(self.tokens(first), self.tokens(second)):
                raise InputError(
                    f"{store.where(second, 0)}: the document {self.name(second)} has another text "
                    f"already, at {store.where(first, 0)}"
                )

    def rows(self, hashes: Keys) -> NDArray[np.int32]:
        """Of documents; -1 for any that is not here."""
        rows = np.full(len(hashes), -1, np.int32)
        for start in range(0, len(hashes) if len(self._sorted) else 0, 2**16):
            own = hashes[start : start + 2**16]
            places = self._sorted.searchsorted(own).clip(max=len(self._sorted) - 1)
            rows[start : start + 2**16] = np.where(
                self._sorted[places] == own, self._order[places], -1
            )
        return rows

    def lengths(self, rows: NDArray[np.integer]) -> Ids:
        return self._texts.ends[rows + 1] - self._texts.ends[rows]

    def tokens(self, row: int) -> NDArray[np.integer]:
        return self._texts[row]

    def name(self, row: int) -> str:
        return bytes(self._names[row].tolist()).decode()
