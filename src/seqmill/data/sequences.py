"""Many token sequences in one flat array, in memory or mapped from a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from seqmill.utils import rng

Ids = NDArray[np.int64]
_SEQUENCES_HASHED_AT_ONCE = 2**12  # This bounds the memory of the temporary arrays.


@dataclass(frozen=True)
class Sequences:
    """A ragged array of token ids, stored end to end without padding."""

    tokens: NDArray[np.integer]  # [tokens]
    ends: NDArray[np.int64]  # [sequences + 1]: sequence i is tokens[ends[i]:ends[i + 1]].

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        """Flatten lists of token ids into one array."""
        ends = np.cumsum([0, *map(len, sequences)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(sequences), np.int32, ends[-1]), ends)

    @classmethod
    def joined(cls, parts: Sequence["Sequences"]) -> Self:
        """Put the sequences of several arrays end to end."""
        lengths = np.concatenate([[0], *(part.lengths() for part in parts)])
        return cls(np.concatenate([part.tokens for part in parts]), lengths.cumsum())

    def __len__(self) -> int:
        """Return the number of sequences."""
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> NDArray[np.integer]:
        """Return a view of one sequence's tokens."""
        return self.tokens[self.ends[index] : self.ends[index + 1]]

    def lengths(self) -> NDArray[np.int32]:
        """Return the number of tokens in each sequence."""
        # Subtracting straight into int32 avoids a temporary array of twice the size.
        lengths = np.empty(len(self), np.int32)
        return np.subtract(self.ends[1:], self.ends[:-1], out=lengths, casting="unsafe")

    def hashes(self) -> rng.Keys:
        """Return a 64-bit hash of each sequence, which is 0 for an empty one."""
        hashes = np.zeros(len(self), np.uint64)
        for start in range(0, len(self), _SEQUENCES_HASHED_AT_ONCE):
            stop = start + _SEQUENCES_HASHED_AT_ONCE
            ends = self.ends[start : stop + 1]
            # A sequence's hash is the sum of the hashes of its (position, token) pairs.
            positions = np.arange(ends[0], ends[-1]) - np.repeat(ends[:-1], np.diff(ends))
            token_hashes = rng.mix(positions << 32 | self.tokens[ends[0] : ends[-1]])
            totals = np.concatenate((np.zeros(1, np.uint64), token_hashes.cumsum()))
            hashes[start:stop] = np.diff(totals[ends - ends[0]])
        return hashes

    def pack(
        self, ids: Ids, eos: int, tag: int | Ids | None = None, longest: int | None = None
    ) -> tuple[Ids, Ids]:
        """Concatenate the sequences at `ids`, ending each with `eos` and starting it with `tag`.

        `tag` is one token id for all, one for each sequence, or None for no leading token.
        A sequence is first cut to `longest` tokens, if that is given.
        Returns the packed tokens [tokens], and the lengths [len(ids)] with those additions.
        """
        starts = self.ends[ids]
        lengths = self.ends[ids + 1] - starts
        if longest is not None:
            lengths = np.minimum(lengths, longest)
        tag_length = 0 if tag is None else 1
        packed_lengths = tag_length + lengths + 1
        packed_starts = np.cumsum(packed_lengths) - packed_lengths
        packed = np.full(packed_lengths.sum(), eos, np.int64)
        packed[spans(packed_starts + tag_length, lengths)] = self.tokens[spans(starts, lengths)]
        if tag is not None:
            packed[packed_starts] = tag
        return packed, packed_lengths


def spans(starts: Ids, lengths: Ids) -> Ids:
    """Concatenate `range(start, start + length)` for each start and length."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
