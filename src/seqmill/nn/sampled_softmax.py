"""The sampled softmax (Jean et al. 2015), for a vocabulary in order of falling frequency."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqmill import keys


class Draw(NamedTuple):
    """Distinct ids, drawn with P(k) = ln((k + 2) / (k + 1)) / ln(vocabulary + 1)."""

    ids: NDArray[np.int64]
    tries: int  # Rejected repeats included.
    vocabulary: int

    @classmethod
    def of(cls, count: int, vocabulary: int, key: int) -> Self:
        tries = 2 * count
        while True:
            uniform = (keys.mix(key, "candidates", np.arange(tries)) >> np.uint64(11)) / 2.0**53
            drawn = np.expm1(uniform * math.log1p(vocabulary)).astype(np.int64) % vocabulary
            firsts = np.sort(np.unique(drawn, return_index=True)[1])[:count]
            if len(firsts) == count:
                return cls(drawn[firsts], int(firsts[-1]) + 1, vocabulary)
            tries *= 4

    def log_chances(self, ids: NDArray[np.integer]) -> Tensor:
        """For each id, the logarithm of the chance that so many tries find it."""
        each = np.log1p(1 / (ids + 1.0)) / math.log1p(self.vocabulary)
        return torch.from_numpy(np.log(-np.expm1(self.tries * np.log1p(-each)))).float()

    def candidates(self, targets: NDArray[np.int64]) -> "Candidates":
        ids = np.concatenate((self.ids, targets))
        return Candidates(torch.from_numpy(ids), self.log_chances(ids))


class Candidates(NamedTuple):
    """The drawn ids, and then each token's target."""

    ids: Tensor
    log_chances: Tensor


def sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, candidates: Candidates
) -> Tensor:
    """The sum over `[tokens, width]`. Only the candidates' rows of `weight` are multiplied."""
    sizes = [len(candidates.ids) - len(hidden), len(hidden)]
    drawn, targets = candidates.ids.split(sizes)
    rows, own_rows = weight.index_select(0, candidates.ids).split(sizes)
    offsets, own_offsets = (bias.index_select(0, candidates.ids) - candidates.log_chances).split(
        sizes
    )
    own = (hidden * own_rows).sum(1) + own_offsets
    others = nn.functional.linear(hidden, rows, offsets).to(own.dtype)
    # Not -inf, whose gradient is NaN if a target is the only candidate.
    others = others.masked_fill_(drawn == targets[:, None], -1e9)
    return nn.functional.softplus(others.logsumexp(1) - own).sum()
