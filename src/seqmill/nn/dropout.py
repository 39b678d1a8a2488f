"""Dropout whose mask depends on the token's random key and the module's name, and nothing else.

A token's mask is a window into one fixed pool of draws, at an offset hashed from its key. That
is many times cheaper than drawing each element, is the same on every device, and lets the
backward pass look the mask up again instead of keeping it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqmill.utils import limits, rng

_OFFSET_BITS = 20  # The pool has 2**20 windows.
# There is a pool for each rate and device. None is ever freed, since a graph may point into it.
_POOLS: dict[tuple[float, torch.device], Tensor] = {}


class Dropout(nn.Module):
    """One site of dropout in a model. `seed_dropout` must have been called on that model."""

    # This odd number makes the site's masks differ from those of other sites. Being a tensor, it
    # does not keep two blocks from sharing compiled code.
    multiplier: Tensor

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
        offsets, pool = self._hash_to_offsets(dropout_keys), self.pool(x.device)
        if not torch.compiler.is_compiling():
            return _DropoutAndAdd.apply(x, residual, offsets, pool)
        # A compiler fuses the look-up with its neighbours, in both passes.
        x = x * pool[offsets[:, None] + torch.arange(x.shape[1], device=x.device)]
        return x if residual is None else residual + x

    def pool(self, device: torch.device) -> Tensor:
        """Return the fixed pool of mask values: 0 with probability `rate`, else `1 / (1 - rate)`.

        The first call for a device must come before any compiling or capturing.
        """
        if (self.rate, device) not in _POOLS:
            draws = rng.mix("dropout pool", np.arange(2**_OFFSET_BITS + limits.WIDTH))
            kept = draws >= np.uint64(int(self.rate * 2**64))
            pool = torch.from_numpy((kept / (1 - self.rate)).astype(np.float32))
            _POOLS.setdefault((self.rate, device), pool.to(device))
        return _POOLS[self.rate, device]

    def head_offsets(self, dropout_keys: Tensor, heads: int) -> Tensor:
        """Return where in the pool each mask for attention weights begins, as `[tokens, heads]`."""
        per_head = dropout_keys[:, None] * (2 * torch.arange(heads, device=dropout_keys.device) + 1)
        return self._hash_to_offsets(per_head)

    def head_masks(self, dropout_keys: Tensor, heads: int, width: int) -> Tensor:
        """Return scaled masks for attention weights over `width` keys, as `[tokens, heads, width]`.

        A wider mask extends a narrower one, so padding does not change which weights are dropped.
        """
        offsets = self.head_offsets(dropout_keys, heads).flatten()
        return _look_up_masks(offsets, width, self.pool(offsets.device)).view(-1, heads, width)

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
            multiplier = torch.tensor(rng.key("dropout", name) | 1)
            module.register_buffer("multiplier", multiplier, persistent=False)


def draw_pools(model: nn.Module, device: torch.device) -> None:
    """Make the pool of every site that drops anything, as compiled code cannot."""
    for module in model.modules():
        if isinstance(module, Dropout) and module.rate > 0:
            module.pool(device)


def _look_up_masks(offsets: Tensor, width: int, pool: Tensor) -> Tensor:
    """Return copies of the pool's windows at these offsets, as `[len(offsets), width]`."""
    windows = pool.as_strided((2**_OFFSET_BITS, width), (1, 1))
    return windows.index_select(0, offsets)


class _DropoutAndAdd(torch.autograd.Function):
    """The function `residual + mask * x`, which saves only the masks' offsets for backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, offsets: Tensor, pool: Tensor
    ) -> Tensor:
        """Return `x` after dropout, plus the residual if there is one, in at least fp32."""
        ctx.save_for_backward(offsets)
        ctx.pool = pool
        ctx.has_residual = residual is not None
        dtype = torch.promote_types(x.dtype, torch.float32)
        masks = _look_up_masks(offsets, x.shape[1], pool).to(dtype)
        # The masks are a fresh copy, so the result can take their memory.
        return masks.mul_(x) if residual is None else torch.addcmul(residual, x, masks, out=masks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """Mask the gradient of `x` with the rebuilt masks, and pass the residual's through."""
        (offsets,) = ctx.saved_tensors
        grad_x = _look_up_masks(offsets, grad.shape[1], ctx.pool).to(grad.dtype).mul_(grad)
        grad_residual = grad if ctx.has_residual else None
        return grad_x, grad_residual, None, None
