"""Queries and documents as packed `[CLS] query [SEP] chunk [SEP]` sequences."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor

from seqmill.data.sequences import Ids
from seqmill.models.cedr import HeadName, Matches
from seqmill.nn.layout import Layout
from seqmill.tasks.encoder.bert.examples import SpecialTokens
from seqmill.utils import rng

Text = NDArray[np.integer]


class PairInputs(NamedTuple):
    tokens: Tensor
    layout: Layout  # Of the chunks.
    owners: Tensor  # [chunks]: each one's pair
    pairs: int
    matches: Matches | None  # For a CEDR head: by pair if chunks are averaged, else by chunk.


class Pairing(BaseModel):
    """A document that does not fit beside its query is divided into equal chunks."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    markers: SpecialTokens
    max_length: PositiveInt
    query_length: PositiveInt
    doc_length: PositiveInt
    chunks: Literal["best", "mean"]
    head: HeadName

    def sizes(self, queries: Ids, documents: Ids) -> tuple[Ids, Ids]:
        """From the texts' lengths, each pair's chunks and tokens."""
        fixed = np.minimum(queries, self.query_length) + 2 + self.markers.between
        documents = np.minimum(documents, self.doc_length)
        chunks = np.maximum(1, -(-documents // (self.max_length - fixed)))
        return chunks, chunks * fixed + documents

    def pack(self, pairs: Sequence[tuple[Text, Text]], noise: rng.Keys | None = None) -> PairInputs:
        """`noise` has a key for each pair."""
        markers, sequences, segments, owners, numbers = self.markers, [], [], [], []
        queries, documents, start = list[Ids](), list[Ids](), 0
        counts, _ = self.sizes(*np.array([(len(a), len(b)) for a, b in pairs]).T)
        for owner, ((query, document), count) in enumerate(zip(pairs, counts, strict=True)):
            query = query[: self.query_length]
            head = np.concatenate(([markers.cls], query, [markers.sep] * markers.between))
            for number, chunk in enumerate(np.array_split(document[: self.doc_length], count)):
                sequences.append(np.concatenate((head, chunk, [markers.sep])))
                segments.append(np.arange(len(sequences[-1])) >= len(head))
                owners.append(owner)
                numbers.append(number)
                rows = start + len(head) + np.arange(len(chunk))
                if number and self.chunks == "mean":
                    documents[-1] = np.concatenate((documents[-1], rows))
                else:
                    queries.append(start + 1 + np.arange(len(query)))
                    documents.append(rows)
                start += len(sequences[-1])
        each = None if noise is None else rng.mix(noise[owners], np.array(numbers))
        layout = Layout.of(np.array([*map(len, sequences)]), each)
        return PairInputs(
            torch.from_numpy(np.concatenate(sequences).astype(np.int64)),
            layout._replace(segments=torch.from_numpy(np.concatenate(segments)).long()),
            torch.tensor(owners),
            len(pairs),
            None if self.head == "plain" else Matches(*_grid(queries), *_grid(documents)),
        )


def _grid(rows: list[Ids]) -> tuple[Tensor, Tensor]:
    lengths = np.array([*map(len, rows)])
    real = np.arange(max(2, lengths.max())) < lengths[:, None]
    grid = np.zeros(real.shape, np.int64)
    grid[real] = np.concatenate(rows)
    return torch.from_numpy(grid), torch.from_numpy(real)
