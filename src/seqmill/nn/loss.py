"""The vocabulary projection fused with label-smoothed cross-entropy.

Logits exist a few rows at a time, in one reused buffer, and the gradients are made while those
rows are at hand. The smoothing term needs no pass over the logits: their mean is the hidden
state times the mean output vector.
"""

from typing import Any

import torch
from torch import Tensor

# Logits in one chunk. BLAS repacks the matrix for each, so larger is faster; but on a CPU, only up
# to the size that the allocator reuses.
_CPU_CHUNK = 7 * 2**20
_ACCELERATOR_CHUNK = 2**27
_MIN_ROWS = 256


def projected_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The summed smoothed loss, and the summed negative log-likelihood (without gradient).

    `hidden` is `[tokens, width]`, `weight` is `[vocabulary, width]` and `targets` is `[tokens]`.
    Under autocast the products are in half precision and the softmax is not.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    wants_grad = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    with torch.autocast(device, enabled=False):
        loss, nll = _Fused.apply(hidden, weight, targets, smoothing, dtype, wants_grad)
    return loss, nll


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        smoothing: float,
        dtype: torch.dtype,
        wants_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        tokens, vocabulary = len(hidden), len(weight)
        hidden = hidden.to(weight.dtype)
        inputs, matrix, targets = hidden.to(dtype), weight.to(dtype), targets[:, None]
        budget = _CPU_CHUNK if hidden.is_cpu else _ACCELERATOR_CHUNK
        chunks = max(1, -(-tokens // max(_MIN_ROWS, budget // vocabulary)))
        rows = max(1, -(-tokens // chunks))
        buffer = inputs.new_empty(rows, vocabulary)
        logit, log_prob = hidden.new_empty(2, tokens, 1)
        mean_vector = weight.mean(0)
        if wants_grad:
            grad_hidden = torch.empty_like(inputs)
            grad_weight = torch.empty_like(weight) if tokens else torch.zeros_like(weight)
            truth = hidden.new_full((rows, 1), smoothing - 1)

        for start in range(0, tokens, rows):
            part = slice(start, start + rows)
            x, y = inputs[part], targets[part]
            scores = torch.mm(x, matrix.T, out=buffer[: len(x)]).to(weight.dtype)
            logit[part], top = scores.gather(1, y), scores.amax(1, keepdim=True)
            torch.softmax(scores, 1, out=scores)
            # The target's probability may underflow, and the likeliest token's cannot.
            log_prob[part] = logit[part] - top + scores.amax(1, keepdim=True).log()
            if wants_grad:
                delta = scores.scatter_add_(1, y, truth[: len(x)]).to(dtype)
                torch.mm(delta, matrix, out=grad_hidden[part])
                if dtype == weight.dtype:
                    grad_weight.addmm_(delta.T, x, beta=int(start > 0))
                elif start > 0:
                    grad_weight.add_(delta.T @ x)
                else:
                    grad_weight.copy_(delta.T @ x)

        nll = -log_prob.sum()
        # Mean over the vocabulary of -log p = -log p(target) + target's logit - mean logit.
        loss = nll + smoothing * (logit.sum() - hidden.sum(0) @ mean_vector)
        if wants_grad:
            every_row = hidden.sum(0) * (-smoothing / vocabulary)
            ctx.save_for_backward(grad_hidden - smoothing * mean_vector, grad_weight, every_row)
        ctx.mark_non_differentiable(nll)
        return loss, nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, every_row = ctx.saved_tensors
        grad_weight = torch.addcmul(every_row * scale, grad_weight, scale)
        return grad_hidden * scale, grad_weight, None, None, None, None
