"""Many token sequences in one flat array, in memory or mapped from a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Sequences:
    tokens: NDArray[np.integer]
    ends: NDArray[np.int64]  # [sequences + 1]: sequence i is tokens[ends[i]:ends[i + 1]]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        ends = np.cumsum([0, *map(len, sequences)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(sequences), np.int32, ends[-1]), ends)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def lengths(self) -> NDArray[np.int32]:
        return np.diff(self.ends).astype(np.int32)

    def pack(self, ids: Ids, end_marker: int) -> tuple[Ids, Ids]:
        """The chosen sequences back to back, each followed by the marker; and their lengths."""
        starts = self.ends[ids]
        lengths = self.ends[ids + 1] - starts
        owner = np.repeat(np.arange(len(ids)), lengths)
        index = np.arange(len(owner))
        shift = starts - (np.cumsum(lengths) - lengths)
        packed = np.full(len(owner) + len(ids), end_marker, np.int64)
        packed[index + owner] = self.tokens[index + shift[owner]]
        return packed, lengths + 1
