"""The distribution over the vocabulary, for searching and scoring."""

import math

import torch
from torch import Tensor, nn

_LOG2_E = math.log2(math.e)
_MANY_ROWS = 32


def as_output(layer: nn.Module) -> nn.Module:
    """Mark a linear layer as one that gives logits or scores, and so is not for Muon."""
    vars(layer)["is_output"] = True
    return layer


def projected_log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`[tokens, vocabulary]` in fp32, with either dimension outermost in memory."""
    if not hidden.is_cpu or len(hidden) < _MANY_ROWS or torch.is_grad_enabled():
        return nn.functional.linear(hidden, weight, bias).float().log_softmax(1)
    # A CPU's BLAS is much quicker this way round. `log_softmax` is then slow, and `exp` always is.
    logits = (weight @ hidden.T).float()
    if bias is not None:
        logits += bias[:, None]
    top = logits.amax(0)
    totals = torch.add(top * -_LOG2_E, logits, alpha=_LOG2_E).exp2_().sum(0)
    return logits.sub_(top + totals.log()).T
