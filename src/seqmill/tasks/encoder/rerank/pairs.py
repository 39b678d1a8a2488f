"""Queries and documents as packed `[CLS] query [SEP] chunk [SEP]` sequences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor

from seqmill.data.sequences import Ids
from seqmill.models.cedr import HeadName, TokenRows
from seqmill.models.cross_encoder import ChunkPooling, Chunks
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils import rng

Pair = tuple[NDArray[np.integer], NDArray[np.integer]]  # The token ids of a query and a document.


class _Chunk(NamedTuple):
    """One sequence of a batch, which holds a whole query and a part of a document."""

    tokens: Ids
    owner: int  # The number of its pair in the batch.
    number: int  # Its number among the chunks of that pair.
    query_length: int
    document_start: int  # The position of the document's first token.


class Pairing(BaseModel):
    """The rules by which a query and a document become a model's input.

    A document that does not fit beside its query is divided into equal chunks.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    markers: SpecialTokens
    max_length: PositiveInt  # The most tokens in one sequence, special ones included.
    query_length: PositiveInt  # A longer query is cut.
    doc_length: PositiveInt  # A longer document is cut, before it is divided.
    chunks: ChunkPooling
    head: HeadName

    def chunk_counts(self, query_lengths: Ids, document_lengths: Ids) -> Ids:
        """Return the number of chunks of each pair, given its texts' lengths before cutting."""
        room = self.max_length - self._tokens_beside_chunk(query_lengths)
        return np.maximum(1, (np.minimum(document_lengths, self.doc_length) + room - 1) // room)

    def token_counts(self, query_lengths: Ids, document_lengths: Ids) -> Ids:
        """Return the tokens in all the chunks of each pair, given its lengths before cutting."""
        chunks = self.chunk_counts(query_lengths, document_lengths)
        document_tokens = np.minimum(document_lengths, self.doc_length)
        return chunks * self._tokens_beside_chunk(query_lengths) + document_tokens

    def pack(self, pairs: Sequence[Pair], pair_keys: rng.Keys | None = None) -> PackedBatch:
        """Return a cross-encoder's input. Dropout needs `pair_keys`, a random key for each pair."""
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

    def _tokens_beside_chunk(self, query_lengths: Ids) -> Ids:
        """Return the number of query tokens and special tokens in every sequence of each pair."""
        return np.minimum(query_lengths, self.query_length) + 2 + self.markers.between

    def _divide(self, pairs: Sequence[Pair]) -> Iterator[_Chunk]:
        """Yield the chunks of each pair in turn."""
        cls, sep = self.markers.cls, self.markers.sep
        lengths = np.array([(len(query), len(document)) for query, document in pairs])
        counts = self.chunk_counts(lengths[:, 0], lengths[:, 1])
        for owner, ((query, document), count) in enumerate(zip(pairs, counts, strict=True)):
            query = query[: self.query_length]
            prefix = np.concatenate(([cls], query, [sep] * self.markers.between))
            for number, part in enumerate(np.array_split(document[: self.doc_length], count)):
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


def _pad_rows(row_lists: list[Ids]) -> tuple[Tensor, Tensor]:
    """Pad lists of rows into a grid at least two wide, and return it with a mask of real cells."""
    lengths = np.array([len(rows) for rows in row_lists])
    real = np.arange(max(2, lengths.max())) < lengths[:, None]
    grid = np.zeros(real.shape, np.int64)
    grid[real] = np.concatenate(row_lists)
    return torch.from_numpy(grid), torch.from_numpy(real)
