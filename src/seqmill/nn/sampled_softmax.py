"""The sampled softmax (Jean et al. 2015), for a vocabulary in order of falling frequency."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqmill.utils import rng

_LOGITS_AT_ONCE = 2**22  # The allocator reuses tensors of this size, and maps larger ones afresh.


class NegativeSamples(NamedTuple):
    """The negative samples of one update: distinct token ids from the log-uniform distribution.

    Each try draws the id k with P(k) = ln((k + 2) / (k + 1)) / ln(vocabulary + 1).
    """

    ids: NDArray[np.int64]
    tries: int  # This also counts the tries that were rejected as repeats.
    vocabulary: int

    @classmethod
    def of(cls, count: int, vocabulary: int, key: int) -> Self:
        """Draw `count` distinct ids, as a function of the random `key`."""
        tries = 2 * count
        while True:
            uniform = (rng.mix(key, "candidates", np.arange(tries)) >> np.uint64(11)) / 2.0**53
            drawn = np.expm1(uniform * math.log1p(vocabulary)).astype(np.int64) % vocabulary
            first_seen = np.sort(np.unique(drawn, return_index=True)[1])[:count]
            if len(first_seen) == count:
                return cls(drawn[first_seen], int(first_seen[-1]) + 1, vocabulary)
            tries *= 4

    def log_chances(self, ids: NDArray[np.integer]) -> Tensor:
        """Return, for each id, the log-probability that `tries` tries draw it at least once."""
        per_try = np.log1p(1 / (ids + 1.0)) / math.log1p(self.vocabulary)
        return torch.from_numpy(np.log(-np.expm1(self.tries * np.log1p(-per_try)))).float()

    def candidates(self, targets: NDArray[np.int64]) -> "Candidates":
        """Return these samples together with a micro-batch's `[tokens]` targets, as tensors."""
        ids = np.concatenate((self.ids, targets))
        correct = torch.from_numpy(np.isin(targets, self.ids))
        return Candidates(torch.from_numpy(ids), self.log_chances(ids), correct)


class Candidates(NamedTuple):
    """The token ids whose logits a sampled softmax computes: the samples, and then the targets."""

    ids: Tensor  # [samples + tokens]
    log_chances: Tensor  # [samples + tokens]: subtracted from the logits, to correct for sampling
    correct: Tensor  # [tokens]: true where the target is also a sample (an "accidental hit")


def sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, candidates: Candidates
) -> Tensor:
    """Return the sampled softmax loss of `[tokens, width]` states, summed over the tokens.

    `weight` is `[vocabulary, width]`, and only the candidates' rows of it are multiplied.
    """
    samples = len(candidates.ids) - len(hidden)
    sizes = [samples, len(hidden)]
    sample_rows, target_rows = weight.index_select(0, candidates.ids).split(sizes)
    corrected_bias = bias.index_select(0, candidates.ids) - candidates.log_chances
    sample_bias, target_bias = corrected_bias.split(sizes)
    target_logits = (hidden * target_rows).sum(1) + target_bias  # [tokens]
    chunks = hidden.split(max(1, _LOGITS_AT_ONCE // samples))
    sample_log_sums = torch.cat(
        [_LogSumExp.apply(nn.functional.linear(x, sample_rows, sample_bias)) for x in chunks]
    )
    # A target that was also sampled is in that sum already.
    log_sums = torch.where(
        candidates.correct, sample_log_sums, torch.logaddexp(sample_log_sums, target_logits)
    )
    return (log_sums - target_logits).sum()


class _LogSumExp(torch.autograd.Function):
    """Each row's `logsumexp` by way of `softmax`, which is much quicker and is the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        """Return each row's `logsumexp` in fp32, and save its softmax for backward."""
        logits = logits.float()
        probabilities = logits.softmax(1)
        ctx.save_for_backward(probabilities)
        return logits.amax(1) - probabilities.amax(1).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Return the saved softmax, scaled by each row's gradient."""
        (probabilities,) = ctx.saved_tensors
        return probabilities * grad[:, None]
