"""The sampled softmax (Jean et al. 2015), for a vocabulary in order of falling frequency."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqmill.utils import rng

_LOGITS_AT_ONCE = 2**22  # The allocator reuses tensors of this size, and maps larger ones afresh.


class Draw(NamedTuple):
    """Distinct ids, drawn with P(k) = ln((k + 2) / (k + 1)) / ln(vocabulary + 1)."""

    ids: NDArray[np.int64]
    tries: int  # Rejected repeats included.
    vocabulary: int

    @classmethod
    def of(cls, count: int, vocabulary: int, key: int) -> Self:
        tries = 2 * count
        while True:
            uniform = (rng.mix(key, "candidates", np.arange(tries)) >> np.uint64(11)) / 2.0**53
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
        hits = torch.from_numpy(np.isin(targets, self.ids))
        return Candidates(torch.from_numpy(ids), self.log_chances(ids), hits)


class Candidates(NamedTuple):
    """The drawn ids, and then each token's target."""

    ids: Tensor
    log_chances: Tensor
    hits: Tensor  # For each target, whether it was also drawn.


def sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, candidates: Candidates
) -> Tensor:
    """The sum over `[tokens, width]`. Only the candidates' rows of `weight` are multiplied."""
    sizes = [len(candidates.ids) - len(hidden), len(hidden)]
    rows, own_rows = weight.index_select(0, candidates.ids).split(sizes)
    offsets, own_offsets = (bias.index_select(0, candidates.ids) - candidates.log_chances).split(
        sizes
    )
    own = (hidden * own_rows).sum(1) + own_offsets
    parts = hidden.split(max(1, _LOGITS_AT_ONCE // sizes[0]))
    others = torch.cat([_LogSumExp.apply(nn.functional.linear(x, rows, offsets)) for x in parts])
    # A target that was also drawn is in that sum already.
    return (torch.where(candidates.hits, others, torch.logaddexp(others, own)) - own).sum()


class _LogSumExp(torch.autograd.Function):
    """Over each row, by way of `softmax`, which is several times quicker and is the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        logits = logits.float()
        ctx.save_for_backward(shares := logits.softmax(1))
        return logits.amax(1) - shares.amax(1).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * grad[:, None]
