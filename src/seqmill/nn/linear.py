"""A linear layer over packed tokens, whose count is new in every batch."""

from typing import Any

import torch
from torch import Tensor, nn

_ROW_MULTIPLE = 32


def rows_for(tokens: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many rows a product over this many tokens should have.

    A CPU compiles a half-precision product for each shape, which takes as long as running it.
    Rounding up leaves few enough shapes for its cache.
    """
    compiled = device.type == "cpu" and dtype.itemsize == 2 and tokens > _ROW_MULTIPLE
    return tokens + -tokens % _ROW_MULTIPLE * compiled


def with_rows(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """`x` in that type, followed by rows of zeros."""
    if rows == len(x):
        return x.to(dtype)
    padded = x.new_empty((rows, *x.shape[1:]), dtype=dtype)
    padded[: len(x)], padded[len(x) :] = x, 0
    return padded


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.ndim == 2 and torch.is_autocast_enabled("cpu"):
            return _Rounded.apply(x, self.weight, self.bias, torch.get_autocast_dtype("cpu"))
        return super().forward(x)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        inputs, matrix = with_rows(x, rows_for(len(x), dtype, x.device), dtype), weight.to(dtype)
        ctx.save_for_backward(inputs, matrix)
        out = nn.functional.linear(inputs, matrix, None if bias is None else bias.to(dtype))
        return out.resize_(len(x), len(weight))  # A slice could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix = ctx.saved_tensors
        x, weight, bias, _ = ctx.needs_input_grad
        padded = with_rows(grad, len(inputs), inputs.dtype)
        return (
            (padded @ matrix)[: len(grad)] if x else None,
            padded.T @ inputs if weight else None,
            grad.sum(0) if bias else None,
            None,
        )
