"""Queries and documents as packed `[CLS] query [SEP] chunk [SEP]` sequences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from seqmill.data.sequences import Ids
from seqmill.models.cedr import HeadName, TokenRows
from seqmill.models.cross_encoder import ChunkPooling, Chunks
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils import rng
from seqmill.utils.numbers import (
    Rows,
)

Tokens = NDArray[np.integer]
Pair = tuple[Tokens, Tokens]  # The token ids of a query and a document.
_DOCUMENT_SHARE_ONE_IN = 4  # No query leaves a long document less of a sequence than this.


class _Chunk(NamedTuple):
    """One sequence of a batch, which holds a whole query and a part of a document."""

    tokens: Ids
    owner: int  # The number of its pair in the batch.
    number: int  # Its number among the chunks of that pair.
    query_length: int
    document_start: int  # The position of the document's first token.


class Pairing(BaseModel):
    """The rules by which a query and a document become a model's input.

    A document that does not fit beside its query is divided into equal chunks, which one forward
    pass reads together. A pair that is too long for one pass is cut in training, and is otherwise
    divided into windows, each of which takes a pass.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    markers: SpecialTokens
    max_length: Rows  # The most tokens in one sequence, special ones included.
    query_length: Rows  # The most tokens of a query in training, or under a PACRR head.
    doc_length: Rows  # The most tokens of a document in one pass, over all its chunks.
    chunks: ChunkPooling
    head: HeadName

    def cut(self, query: Tokens, document: Tokens) -> Pair:
        """Return as much of a query and a document as training reads."""
        return query[: self.query_length], document[: self.doc_length]

    def cut_sizes(self, query_lengths: Ids, document_lengths: Ids) -> Ids:
        """Return the tokens in all the chunks of each pair, once it has been `cut`."""
        return self._token_counts(
            np.minimum(query_lengths, self.query_length),
            np.minimum(document_lengths, self.doc_length),
        )

    def windows(self, query: Tokens, document: Tokens) -> list[list[Pair]]:
        """Pair each equal part of a query with each equal part of a document. Most have one."""
        lengths = np.array([len(query)]), np.array([len(document)])
        (query_parts,), (document_parts,) = self._part_counts(*lengths)
        return [
            [(query_part, part) for part in np.array_split(document, document_parts)]
            for query_part in np.array_split(query, query_parts)
        ]

    def window_sizes(self, query_lengths: Ids, document_lengths: Ids) -> Ids:
        """Return the tokens in all the chunks of each pair's first window, which is its largest."""
        query_parts, document_parts = self._part_counts(query_lengths, document_lengths)
        return self._token_counts(
            _divide_up(query_lengths, query_parts), _divide_up(document_lengths, document_parts)
        )

    def pool_windows(self, scores: NDArray[np.float64]) -> float:
        """Return a pair's score from those of its `windows`, as the mean over its query's parts."""
        by_query_part = scores.max(1) if self.chunks == "best" else scores.mean(1)
        return float(by_query_part.mean())

    def pack(self, pairs: Sequence[Pair], pair_keys: rng.Keys | None = None) -> PackedBatch:
        """Return a cross-encoder's input, for pairs that are `cut` or are `windows`.

        Dropout needs `pair_keys`, a random key for each pair.
        """
        chunks = list(self._divide(pairs))
        owners = [chunk.owner for chunk in chunks]
        chunk_keys = None
        if pair_keys is not None:
            chunk_keys = rng.mix(pair_keys[owners], np.array([chunk.number for chunk in chunks]))
        layout = Layout.of(np.array([len(chunk.tokens) for chunk in chunks]), chunk_keys)
        in_document = [np.arange(len(chunk.tokens)) >= chunk.document_start for chunk in chunks]
        token_rows = None if self.head == "plain" else self._token_rows(chunks)
        return PackedBatch(
            torch.from_numpy(np.concatenate([chunk.tokens for chunk in chunks]).astype(np.int64)),
            layout._replace(segments=torch.from_numpy(np.concatenate(in_document)).long()),
            rows=layout.bounds[:-1].long(),
            extra=Chunks(torch.tensor(owners), len(pairs), self.chunks, token_rows),
        )

    @property
    def _room(self) -> int:
        """The most tokens of a query and a document that one sequence holds."""
        return self.max_length - 2 - self.markers.between

    def _part_counts(self, query_lengths: Ids, document_lengths: Ids) -> tuple[Ids, Ids]:
        """Return the number of equal parts of each query, and of each document, in `windows`."""
        longest_query = np.full_like(query_lengths, self.query_length)
        if self.head != "pacrr":  # That head has weights for each position in a query.
            # A query is whole if it leaves its document a fair share, or all that it needs.
            needed = np.clip(document_lengths, 1, max(1, self._room // _DOCUMENT_SHARE_ONE_IN))
            longest_query = np.maximum(longest_query, self._room - needed)
        return (
            np.maximum(1, _divide_up(query_lengths, longest_query)),
            np.maximum(1, _divide_up(document_lengths, self.doc_length)),
        )

    def _chunk_counts(self, query_lengths: Ids, document_lengths: Ids) -> Ids:
        """Return the number of chunks of each pair that is read in one pass."""
        return np.maximum(1, _divide_up(document_lengths, self._room - query_lengths))

    def _token_counts(self, query_lengths: Ids, document_lengths: Ids) -> Ids:
        """Return the tokens in all the chunks of each pair that is read in one pass."""
        beside_chunk = query_lengths + self.max_length - self._room
        return self._chunk_counts(query_lengths, document_lengths) * beside_chunk + document_lengths

    def _divide(self, pairs: Sequence[Pair]) -> Iterator[_Chunk]:
        """Yield the chunks of each pair in turn."""
        cls, sep = self.markers.cls, self.markers.sep
        lengths = np.array([(len(query), len(document)) for query, document in pairs])
        counts = self._chunk_counts(lengths[:, 0], lengths[:, 1])
        for owner, ((query, document), count) in enumerate(zip(pairs, counts, strict=True)):
            prefix = np.concatenate(([cls], query, [sep] * self.markers.between))
            for number, part in enumerate(np.array_split(document, count)):
                tokens = np.concatenate((prefix, part, [sep]))
                yield _Chunk(tokens, owner, number, len(query), len(prefix))

    def _token_rows(self, chunks: list[_Chunk]) -> TokenRows:
        """Return the rows that a CEDR head compares, once these chunks are packed.

        If chunks are averaged, a pair's whole document is compared with its first chunk's query.
        """
        query_rows: list[Ids] = []
        document_rows: list[Ids] = []
        start = 0
        for chunk in chunks:
            end = start + len(chunk.tokens)
            rows = np.arange(start + chunk.document_start, end - 1)
            if chunk.number > 0 and self.chunks == "mean":
                document_rows[-1] = np.concatenate((document_rows[-1], rows))
            else:
                query_rows.append(start + 1 + np.arange(chunk.query_length))
                document_rows.append(rows)
            start = end
        return TokenRows(*_pad_rows(query_rows), *_pad_rows(document_rows))


def _divide_up(dividends: Ids, divisors: Ids | int) -> Ids:
    """Divide whole numbers, and round the quotients up."""
    quotients: Ids = np.floor_divide(dividends + divisors - 1, divisors)
    return quotients


def _pad_rows(row_lists: list[Ids]) -> tuple[Tensor, Tensor]:
    """Pad lists of rows into a grid at least two wide, and return it with a mask of real cells."""
    lengths = np.array([len(rows) for rows in row_lists])
    real = np.arange(max(2, lengths.max())) < lengths[:, None]
    grid = np.zeros(real.shape, np.int64)
    grid[real] = np.concatenate(row_lists)
    return torch.from_numpy(grid), torch.from_numpy(real)
