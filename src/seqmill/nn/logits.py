"""The distribution over the vocabulary, for searching and scoring."""

import math

import torch
from torch import Tensor, nn

_LOG2_E = math.log2(math.e)
_MANY_ROWS, _SLICE = 32, 1024
_SAFE = 2.0**100  # Sums between this and its inverse have neither overflowed nor lost precision.


def as_output(layer: nn.Module) -> nn.Module:
    """Mark a linear layer as one that gives logits or scores, and so is not for Muon."""
    vars(layer)["is_output"] = True
    return layer


def projected_log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`[tokens, vocabulary]` in fp32, with either dimension outermost in memory."""
    plain = hidden.is_cpu and hidden.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and len(hidden) >= _MANY_ROWS and not torch.is_grad_enabled():
        logits, totals = _in_base_two(hidden, weight, bias)
        if totals.min() > _SAFE**-1 and totals.max() < _SAFE:
            return torch.add(-totals.log(), logits, alpha=1 / _LOG2_E, out=logits).T
    return nn.functional.linear(hidden, weight, bias).float().log_softmax(1)


def _in_base_two(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """`[vocabulary, tokens]` logits, and each token's sum of their powers.

    A CPU's BLAS is much quicker this way round, and `exp2` than `exp`. Each slice is summed while
    it is in the cache, without the usual pass that takes off the largest logit.
    """
    scaled, logits = (hidden * _LOG2_E).T, hidden.new_empty(len(weight), len(hidden))
    totals = hidden.new_zeros(len(hidden))
    for start in range(0, len(weight), _SLICE):
        rows = slice(start, start + _SLICE)
        own = torch.mm(weight[rows], scaled, out=logits[rows])
        if bias is not None:
            own.add_(bias[rows, None], alpha=_LOG2_E)
        totals += own.exp2().sum(0)
    return logits, totals
