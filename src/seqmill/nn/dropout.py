"""Dropout whose mask depends on the token's random key and the module's name, and nothing else.

A token's mask is a window into one fixed pool of draws, at an offset hashed from its key. That
is many times cheaper than drawing each element, is the same on every device, and lets the
backward pass look the mask up again instead of keeping it.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqmill.utils import limits, rng

_OFFSET_BITS = 20  # The pool has 2**20 windows.


class Dropout(nn.Module):
    """One site of dropout in a model. `seed_dropout` must have been called on that model."""

    multiplier: int  # This odd number makes the site's masks differ from those of other sites.

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def active(self, dropout_keys: Tensor | None) -> bool:
        """Return whether a call with these keys would drop anything."""
        return self.training and self.rate > 0 and dropout_keys is not None

    def forward(
        self, x: Tensor, dropout_keys: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """Return `dropout(x)`, plus `residual` if there is one.

        `x` is `[tokens, width]` and `dropout_keys` is `[tokens]`. Without keys, nothing is dropped.
        """
        if dropout_keys is None or not self.active(dropout_keys):
            return x if residual is None else residual + x
        return _DropoutAndAdd.apply(x, residual, self._hash_to_offsets(dropout_keys), self.rate)

    def head_masks(self, dropout_keys: Tensor, heads: int, width: int) -> Tensor:
        """Return scaled masks for attention weights over `width` keys, as `[tokens, heads, width]`.

        A wider mask extends a narrower one, so padding does not change which weights are dropped.
        """
        per_head = dropout_keys[:, None] * (2 * torch.arange(heads, device=dropout_keys.device) + 1)
        offsets = self._hash_to_offsets(per_head.flatten())
        return _look_up_masks(offsets, width, self.rate).view(-1, heads, width)

    def _hash_to_offsets(self, dropout_keys: Tensor) -> Tensor:
        """Return the offset in the pool at which each key's mask begins."""
        # This is multiply-shift hashing: the product wraps, and its top bits are well mixed.
        return ((dropout_keys * self.multiplier) >> (64 - _OFFSET_BITS)) & (2**_OFFSET_BITS - 1)


def seed_dropout(model: nn.Module, keep_existing: bool = False) -> None:
    """Seed each `Dropout` by its name in the whole model, which splitting it does not change.

    With `keep_existing`, one that a submodule has already seeded stays as it is.
    """
    for name, module in model.named_modules():
        if isinstance(module, Dropout) and not (keep_existing and hasattr(module, "multiplier")):
            module.multiplier = rng.key("dropout", name) | 1


@lru_cache(maxsize=8)
def _draw_pool(rate: float, device: torch.device) -> Tensor:
    """Return the fixed pool of mask values: 0 with probability `rate`, else `1 / (1 - rate)`."""
    draws = rng.mix("dropout pool", np.arange(2**_OFFSET_BITS + limits.WIDTH))
    kept = draws >= np.uint64(int(rate * 2**64))
    return torch.from_numpy((kept / (1 - rate)).astype(np.float32)).to(device)


def _look_up_masks(offsets: Tensor, width: int, rate: float) -> Tensor:
    """Return copies of the pool's windows at these offsets, as `[len(offsets), width]`."""
    windows = _draw_pool(rate, offsets.device).as_strided((2**_OFFSET_BITS, width), (1, 1))
    return windows.index_select(0, offsets)


class _DropoutAndAdd(torch.autograd.Function):
    """The function `residual + mask * x`, which saves only the masks' offsets for backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, offsets: Tensor, rate: float
    ) -> Tensor:
        """Return `x` after dropout, plus the residual if there is one, in at least fp32."""
        ctx.save_for_backward(offsets)
        ctx.rate = rate
        ctx.has_residual = residual is not None
        dtype = torch.promote_types(x.dtype, torch.float32)
        masks = _look_up_masks(offsets, x.shape[1], rate).to(dtype)
        # The masks are a fresh copy, so the result can take their memory.
        return masks.mul_(x) if residual is None else torch.addcmul(residual, x, masks, out=masks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """Mask the gradient of `x` with the rebuilt masks, and pass the residual's through."""
        (offsets,) = ctx.saved_tensors
        grad_x = _look_up_masks(offsets, grad.shape[1], ctx.rate).to(grad.dtype).mul_(grad)
        grad_residual = grad if ctx.has_residual else None
        return grad_x, grad_residual, None, None
