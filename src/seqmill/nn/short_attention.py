"""Attention over short packed sequences on a CPU, as one function with its own backward pass.

At these lengths, plain batched products in fp32 are faster than PyTorch's fused kernel, and than
half precision. They are also so small that moving their operands takes as long as they do, so each
operand is gathered once, and each gradient is written where it is next read.
"""

from typing import Any

import torch
from torch import Tensor

from seqmill.nn.layout import Layout

MAX_KEYS = 128  # With more keys than this, the fused kernel is faster.


def attend_short(
    x: Tensor,
    kv: Tensor | None,
    layouts: tuple[Layout, Layout],
    causal: bool,
    dropout_masks: Tensor | None,
) -> Tensor:
    """Return the result of `nn.packed.attend`, which describes these arguments."""
    with torch.autocast("cpu", enabled=False):
        return _ShortAttention.apply(x, kv, layouts, causal, dropout_masks)


class _ShortAttention(torch.autograd.Function):
    """Padding, attention and unpadding. A padded tensor is `[heads * sequences, longest, ...]`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        kv: Tensor | None,
        layouts: tuple[Layout, Layout],
        causal: bool,
        dropout_masks: Tensor | None,
    ) -> Tensor:
        """Return the packed result, in the dtype of the values."""
        layout, key_layout = ctx.layouts = layouts
        padded = [_pad(x, layout)] if kv is None else [_pad(x, layout), _pad(kv, key_layout)]
        q, k, v = _split(padded)
        if causal:  # Padding comes last, so this hides it from every real query too.
            bias = q.new_full((layout.longest, layout.longest), -torch.inf).triu_(1)
        else:
            bias = key_layout.real.to(q.dtype).log().repeat(x.shape[-2], 1)[:, None]
        weights = torch.baddbmm(bias, q, k.mT, alpha=q.shape[-1] ** -0.5)
        torch.softmax(weights, 2, out=weights)
        kept = weights if dropout_masks is None else weights * _pad(dropout_masks, layout)
        ctx.save_for_backward(weights, kept, *padded)
        return _unpad(kept @ v, layout).to(x.dtype if kv is None else kv.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the packed gradients of `x` and `kv`."""
        weights, kept, *padded = ctx.saved_tensors
        layout, key_layout = ctx.layouts
        grads = [torch.empty_like(tensor) for tensor in padded]
        (q, k, v), (grad_q, grad_k, grad_v) = _split(padded), _split(grads)
        grad_out = _pad(grad, layout)
        # The padding repeats a real token's gradient, which must count only once.
        kept = kept * layout.real.repeat(grad.shape[1], 1)[:, :, None].to(kept.dtype)
        torch.bmm(kept.mT, grad_out, out=grad_v)
        grad_scores = (grad_out @ v.mT).mul_(kept)
        grad_scores.addcmul_(weights, grad_scores.sum(2, keepdim=True), value=-1)
        grad_scores *= q.shape[-1] ** -0.5
        torch.bmm(grad_scores, k, out=grad_q)
        torch.bmm(grad_scores.mT, q, out=grad_k)
        grad_kv = _unpad(grads[1], key_layout) if len(grads) == 2 else None
        return _unpad(grads[0], layout), grad_kv, None, None, None


def _split(padded: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the queries, keys and values, from one tensor of all three or from two."""
    return tuple(padded[0]) if len(padded) == 1 else (padded[0], *padded[1])


def _pad(packed: Tensor, layout: Layout) -> Tensor:
    """Pad `[tokens, ..., heads, width]` to `[..., heads * sequences, longest, width]`, in fp32."""
    *groups, heads, width = packed.shape[1:]
    rows = layout.packed_rows(packed.shape[1:-1].numel())
    padded = packed.reshape(-1, width).index_select(0, rows)
    padded = padded.view(*groups, heads * len(layout.real), layout.longest, width)
    return padded.to(torch.promote_types(padded.dtype, torch.float32))


def _unpad(padded: Tensor, layout: Layout) -> Tensor:
    """Pack a tensor of the shape that `_pad` gives."""
    heads = padded.unflatten(-3, (-1, len(layout.real))).shape[:-3]
    width = padded.shape[-1]
    rows = layout.padded_rows(heads.numel())
    return padded.view(-1, width).index_select(0, rows).view(-1, *heads, width)
