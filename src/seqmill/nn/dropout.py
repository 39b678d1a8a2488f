"""Dropout whose mask is a function of (token key, site), and of nothing else.

A token's mask is a window into one fixed pool of draws, at an offset hashed from its key. That
is many times cheaper than drawing each element, is the same on every device, and lets the
backward pass look the mask up again instead of keeping it.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqmill.utils import rng

_OFFSET_BITS = 20
MAX_WIDTH = 2**16


class Dropout(nn.Module):
    """One dropout site. `name_sites` must have been called on the model that holds it."""

    multiplier: int

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def active(self, dropout_keys: Tensor | None) -> bool:
        return self.training and self.rate > 0 and dropout_keys is not None

    def forward(
        self, x: Tensor, dropout_keys: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + dropout(x)` for `x` of `[tokens, width]` and `noise` of `[tokens]`."""
        if dropout_keys is None or not self.active(dropout_keys):
            return x if residual is None else residual + x
        return _Drop.apply(x, residual, self._offsets(dropout_keys), self.rate)

    def head_masks(self, dropout_keys: Tensor, heads: int, width: int) -> Tensor:
        """`[tokens, heads, width]` scaled masks. A wider mask extends a narrower one."""
        per_head = dropout_keys[:, None] * (2 * torch.arange(heads, device=dropout_keys.device) + 1)
        return _masks(self._offsets(per_head.flatten()), width, self.rate).view(-1, heads, width)

    def _offsets(self, dropout_keys: Tensor) -> Tensor:
        # Multiply-shift hashing: the product wraps, and its top bits are the well-mixed ones.
        return ((dropout_keys * self.multiplier) >> (64 - _OFFSET_BITS)) & (2**_OFFSET_BITS - 1)


def name_sites(model: nn.Module) -> None:
    """Key each site by its name in the whole model, which splitting the model does not change."""
    for name, module in model.named_modules():
        if isinstance(module, Dropout):
            module.multiplier = rng.key("dropout", name) | 1


@lru_cache(maxsize=8)
def _pool(rate: float, device: torch.device) -> Tensor:
    draws = rng.mix("dropout pool", np.arange(2**_OFFSET_BITS + MAX_WIDTH))
    kept = draws >= np.uint64(int(rate * 2**64))
    return torch.from_numpy((kept / (1 - rate)).astype(np.float32)).to(device)


def _masks(offsets: Tensor, width: int, rate: float) -> Tensor:
    windows = _pool(rate, offsets.device).as_strided((2**_OFFSET_BITS, width), (1, 1))
    return windows.index_select(0, offsets)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, offsets: Tensor, rate: float
    ) -> Tensor:
        ctx.save_for_backward(offsets)
        ctx.rate, ctx.has_residual = rate, residual is not None
        out = _masks(offsets, x.shape[1], rate).to(torch.promote_types(x.dtype, torch.float32))
        return out.mul_(x) if residual is None else torch.addcmul(residual, x, out, out=out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (offsets,) = ctx.saved_tensors
        masked = _masks(offsets, grad.shape[1], ctx.rate).to(grad.dtype).mul_(grad)
        return masked, grad if ctx.has_residual else None, None, None
