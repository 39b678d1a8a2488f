"""Log-probabilities over the vocabulary, for searching and scoring."""

import math

import torch
from torch import Tensor, nn

_LOG2_E = math.log2(math.e)
_MIN_FAST_TOKENS = 32  # With fewer tokens, the CPU's fast path does not pay.
_VOCABULARY_SLICE = 1024  # The fast path makes logits for this many entries at a time.
# Sums between this and its inverse have neither overflowed nor lost precision.
_MAX_SAFE_SUM = 2.0**100


def as_output(layer: nn.Module) -> nn.Module:
    """Mark a linear layer as one that gives logits or scores, which Muon leaves to AdamW."""
    vars(layer)["is_output"] = True
    return layer


def projected_log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `log_softmax(hidden @ weight.T + bias)` as `[tokens, vocabulary]`, in fp32.

    `hidden` is `[tokens, width]` and `weight` is `[vocabulary, width]`. The result may be a
    transposed view, and so need not be contiguous.
    """
    is_cpu_fp32 = (
        hidden.is_cpu and hidden.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )
    if is_cpu_fp32 and len(hidden) >= _MIN_FAST_TOKENS and not torch.is_grad_enabled():
        logits, sums = _project_in_base_two(hidden, weight, bias)
        if sums.min() > _MAX_SAFE_SUM**-1 and sums.max() < _MAX_SAFE_SUM:
            return torch.add(-sums.log(), logits, alpha=1 / _LOG2_E, out=logits).T
    return nn.functional.linear(hidden, weight, bias).float().log_softmax(1)


def _project_in_base_two(
    hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `[vocabulary, tokens]` logits times log2(e), and each token's sum of `exp2` of them.

    A CPU's BLAS is much quicker this way round, and `exp2` than `exp`. Each slice is summed while
    it is in the cache, without the usual pass that subtracts the largest logit, so the caller must
    check the sums for overflow.
    """
    scaled = (hidden * _LOG2_E).T  # [width, tokens]
    logits = hidden.new_empty(len(weight), len(hidden))
    sums = hidden.new_zeros(len(hidden))
    for start in range(0, len(weight), _VOCABULARY_SLICE):
        rows = slice(start, start + _VOCABULARY_SLICE)
        slice_logits = torch.mm(weight[rows], scaled, out=logits[rows])
        if bias is not None:
            slice_logits.add_(bias[rows, None], alpha=_LOG2_E)
        sums += slice_logits.exp2().sum(0)
    return logits, sums
