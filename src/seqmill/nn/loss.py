"""The vocabulary projection fused with label-smoothed cross-entropy.

Logits exist a few rows at a time, in one reused buffer, and the gradients are made while those
rows are at hand. The smoothing term needs no pass over the logits: their mean is the hidden
state times the mean output vector.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmill.nn.linear import rows_for, with_rows

# Logits in one chunk. BLAS repacks the matrix for each, so larger is faster; but on a CPU, only up
# to the size that the allocator reuses.
_CPU_CHUNK = 7 * 2**20
_ACCELERATOR_CHUNK = 2**27
_MIN_ROWS = 256
_CPU_SLICE = 2**17  # Logits that stay in a core's cache through the softmax.


class CrossEntropy(NamedTuple):
    """Sums over the tokens. Only `loss` has a gradient."""

    loss: Tensor
    nll: Tensor  # Without smoothing.
    hits: Tensor  # How many targets were the likeliest token.


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> CrossEntropy:
    """The plain way, for `[tokens, classes]` logits that exist already."""
    log_probs = logits.float().log_softmax(1)
    loss = nll = -log_probs.gather(1, targets[:, None]).sum()
    if smoothing:
        loss = (1 - smoothing) * nll - smoothing * log_probs.mean(1).sum()
    return CrossEntropy(loss, nll.detach(), (logits.argmax(1) == targets).sum())


def projected_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float, bias: Tensor | None = None
) -> CrossEntropy:
    """`hidden` is `[tokens, width]`, `weight` is `[vocabulary, width]` and `targets` is `[tokens]`.

    Under autocast the products are in half precision and the softmax is not.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    learns = any(x is not None and x.requires_grad for x in (hidden, weight, bias))
    wants_grad = torch.is_grad_enabled() and learns
    with torch.autocast(device, enabled=False):
        sums = _Fused.apply(hidden, weight, bias, targets, smoothing, dtype, wants_grad)
    return CrossEntropy(*sums)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        dtype: torch.dtype,
        wants_grad: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, vocabulary = len(hidden), len(weight)
        hidden = hidden.to(weight.dtype)
        matrix, targets = weight.to(dtype), targets[:, None]
        budget = _CPU_CHUNK if hidden.is_cpu else _ACCELERATOR_CHUNK
        chunks = max(1, -(-tokens // max(_MIN_ROWS, budget // vocabulary)))
        rows = rows_for(max(1, -(-tokens // chunks)), dtype, hidden.device)
        buffer = matrix.new_empty(rows, vocabulary)
        found = hidden.new_empty(tokens, 3)
        mean_vector = weight.mean(0)
        if wants_grad:
            grad_hidden = torch.empty_like(hidden)
            grad_weight = torch.empty_like(weight) if tokens else torch.zeros_like(weight)
            grad_bias = weight.new_full((vocabulary,), -smoothing * tokens / vocabulary)

        for start in range(0, tokens, rows):
            part = slice(start, start + rows)
            y = targets[part]
            x = with_rows(hidden[part], rows_for(len(y), dtype, hidden.device), dtype)
            delta = torch.mm(x, matrix.T, out=buffer[: len(x)])  # Any rows beyond `y` stay zero.
            found[part] = _to_errors(delta[: len(y)], y, bias, smoothing, weight.dtype)
            if wants_grad:
                grad_hidden[part] = (delta @ matrix)[: len(y)]
                if bias is not None:
                    grad_bias += delta.sum(0, dtype=weight.dtype)
                if not ctx.needs_input_grad[1]:
                    continue
                if dtype == weight.dtype:
                    grad_weight.addmm_(delta.T, x, beta=int(start > 0))
                elif start > 0:
                    grad_weight.add_(delta.T @ x)
                else:
                    grad_weight.copy_(delta.T @ x)

        logit, top, top_probability = found.T
        # The target's probability may underflow, and the likeliest token's cannot.
        log_prob = logit - top + top_probability.log()
        nll, hits = -log_prob.sum(), (logit >= top).sum()
        # Mean over the vocabulary of -log p = -log p(target) + target's logit - mean logit.
        mean_logits = hidden.sum(0) @ mean_vector + (0 if bias is None else tokens * bias.mean())
        loss = nll + smoothing * (logit.sum() - mean_logits)
        if wants_grad:
            every_row = hidden.sum(0) * (-smoothing / vocabulary)
            grad_hidden = grad_hidden - smoothing * mean_vector
            ctx.save_for_backward(grad_hidden, grad_weight, every_row, grad_bias)
        ctx.mark_non_differentiable(nll, hits)
        return loss, nll, hits

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, every_row, grad_bias = ctx.saved_tensors
        weight, bias = ctx.needs_input_grad[1:3]
        grad_weight = torch.addcmul(every_row * scale, grad_weight, scale) if weight else None
        return grad_hidden * scale, grad_weight, grad_bias * scale if bias else None, *[None] * 4


def _to_errors(
    logits: Tensor, targets: Tensor, bias: Tensor | None, smoothing: float, exact: torch.dtype
) -> Tensor:
    """Turn `logits` into probabilities, less the target's share of the truth, in place.

    Gives `[rows, 3]`: the target's logit, the highest logit, and the highest probability.
    """
    budget = _CPU_SLICE * torch.get_num_threads() if logits.is_cpu else _ACCELERATOR_CHUNK
    rows, found = max(1, budget // logits.shape[1]), []
    truth = logits.new_full((min(rows, len(logits)), 1), smoothing - 1, dtype=exact)
    for stored, y in zip(logits.split(rows), targets.split(rows), strict=True):
        scores = stored.to(exact)
        if bias is not None:
            scores += bias
        logit, top = scores.gather(1, y), scores.amax(1, keepdim=True)
        torch.softmax(scores, 1, out=scores)
        found.append(torch.cat((logit, top, scores.amax(1, keepdim=True)), 1))
        stored.copy_(scores.scatter_add_(1, y, truth))
    return torch.cat(found)
