"""Many token sequences in one flat array, in memory or mapped from a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seqmill.utils import rng

Ids = NDArray[np.int64]
_HASHED_AT_ONCE = 2**12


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

    def __getitem__(self, index: int) -> NDArray[np.integer]:
        return self.tokens[self.ends[index] : self.ends[index + 1]]

    def lengths(self) -> NDArray[np.int32]:
        found = np.empty(len(self), np.int32)
        return np.subtract(self.ends[1:], self.ends[:-1], out=found, casting="unsafe")

    def hashes(self) -> rng.Keys:
        """Of each sequence; 0 for an empty one."""
        found = np.zeros(len(self), np.uint64)
        for start in range(0, len(self), _HASHED_AT_ONCE):
            ends = self.ends[start : start + _HASHED_AT_ONCE + 1]
            places = np.arange(ends[0], ends[-1]) - np.repeat(ends[:-1], np.diff(ends))
            each = rng.mix(places << 32 | self.tokens[ends[0] : ends[-1]])
            totals = np.concatenate((np.zeros(1, np.uint64), each.cumsum()))
            found[start : start + _HASHED_AT_ONCE] = np.diff(totals[ends - ends[0]])
        return found

    def pack(self, ids: Ids, end_marker: int, tag: int | Ids | None = None) -> tuple[Ids, Ids]:
        """The chosen sequences back to back, each between tag and marker; and their lengths."""
        starts = self.ends[ids]
        lengths = self.ends[ids + 1] - starts
        lead = int(tag is not None)
        sizes = lead + lengths + 1
        places = np.cumsum(sizes) - sizes
        packed = np.full(sizes.sum(), end_marker, np.int64)
        packed[spans(places + lead, lengths)] = self.tokens[spans(starts, lengths)]
        if tag is not None:
            packed[places] = tag
        return packed, sizes


def spans(starts: Ids, lengths: Ids) -> Ids:
    """The indices of some ranges, back to back."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
