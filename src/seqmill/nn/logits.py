"""The distribution over the vocabulary, for searching and scoring."""

import math

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)
_MANY_ROWS = 32


def projected_log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
    """`[tokens, vocabulary]` in fp32, with either dimension outermost in memory."""
    if not hidden.is_cpu or len(hidden) < _MANY_ROWS or torch.is_grad_enabled():
        return (hidden @ weight.T).float().log_softmax(1)
    # A CPU's BLAS is much quicker this way round. `log_softmax` is then slow, and `exp` always is.
    logits = (weight @ hidden.T).float()
    top = logits.amax(0)
    totals = torch.add(top * -_LOG2_E, logits, alpha=_LOG2_E).exp2_().sum(0)
    return logits.sub_(top + totals.log()).T
