"""A linear layer that stays fast under a CPU's mixed precision, however the token count varies."""

from typing import Any

import torch
from torch import Tensor, nn

_ROW_MULTIPLE = 32


def round_up_rows(tokens: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return the number of rows to which a matrix product over this many tokens should be padded.

    A CPU compiles a half-precision product for each shape, which takes as long as running it.
    Rounding up leaves few enough shapes for its cache. Other products need no padding.
    """
    if device.type == "cpu" and dtype.itemsize == 2 and tokens > _ROW_MULTIPLE:
        return tokens + -tokens % _ROW_MULTIPLE
    return tokens


def pad_rows(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Return `x` in `dtype`, with zeros appended to make `rows` rows in all."""
    if rows == len(x):
        return x.to(dtype)
    padded = x.new_empty((rows, *x.shape[1:]), dtype=dtype)
    padded[: len(x)] = x
    padded[len(x) :] = 0
    return padded


class Linear(nn.Linear):
    """An `nn.Linear` that pads its input to one of a few shapes, under autocast on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the linear map, padding a matrix's rows first under autocast on a CPU."""
        if x.is_cpu and x.ndim == 2 and torch.is_autocast_enabled("cpu"):
            return _PaddedLinear.apply(x, self.weight, self.bias, torch.get_autocast_dtype("cpu"))
        return super().forward(x)


class _PaddedLinear(torch.autograd.Function):
    """A linear map in `dtype`, whose forward and backward products all have rounded-up rows."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Pad the rows of `x`, apply the linear map in `dtype`, and drop the padding."""
        inputs = pad_rows(x, round_up_rows(len(x), dtype, x.device), dtype)
        matrix = weight.to(dtype)
        ctx.save_for_backward(inputs, matrix)
        out = nn.functional.linear(inputs, matrix, None if bias is None else bias.to(dtype))
        return out.resize_(len(x), len(weight))  # A slice could not be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, weight and bias, multiplying padded rows."""
        inputs, matrix = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad, _ = ctx.needs_input_grad
        padded = pad_rows(grad, len(inputs), inputs.dtype)
        return (
            (padded @ matrix)[: len(grad)] if x_needs_grad else None,
            padded.T @ inputs if weight_needs_grad else None,
            grad.sum(0) if bias_needs_grad else None,
            None,
        )
