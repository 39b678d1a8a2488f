"""RMSNorm, rotation and SwiGLU for training on a CPU, with backward passes that are written out.

Autograd's own passes make a new tensor for every step of these, and keep several. On a CPU that
takes a third of the time of a Llama block whose weights are frozen.
"""

from typing import Any

import torch
from torch import Tensor, nn


def is_eager_cpu_training(x: Tensor) -> bool:
    """Return whether a CPU will differentiate by `x`, with no compiler, which does better."""
    is_training = x.requires_grad and torch.is_grad_enabled()
    return is_training and x.is_cpu and not torch.compiler.is_compiling()


def suits(x: Tensor) -> bool:
    """Return whether the functions here that compute in their input's type should take `x`."""
    return is_eager_cpu_training(x) and x.dtype.itemsize >= 4


class RmsNorm(nn.RMSNorm):
    """An `nn.RMSNorm` of `[tokens, width]` that keeps only its input for the backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        """Scale each row to a root mean square of 1, and multiply it by the gains."""
        if suits(x) and x.ndim == 2:
            return _RmsNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


class _RmsNorm(torch.autograd.Function):
    """The function of `RmsNorm`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gains: Tensor, eps: float) -> Tensor:
        """Return the normalised rows, times the gains."""
        squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_()
        factors = squares.div_(x.shape[1]).add_(eps).rsqrt_()  # [tokens, 1]
        ctx.save_for_backward(x, gains, factors)
        return (x * factors).mul_(gains)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Return the gradients of the input and, unless they are frozen, of the gains."""
        x, gains, factors = ctx.saved_tensors
        products = grad * x
        grad_gains = products.T.mv(factors[:, 0]) if ctx.needs_input_grad[1] else None
        along_x = products.mv(gains)[:, None].mul_(factors.square()).div_(x.shape[1])
        grad_x = torch.mul(grad, gains, out=products).addcmul_(x, along_x, value=-1)
        return grad_x.mul_(factors), grad_gains, None


class SwiGlu(torch.autograd.Function):
    """SwiGLU, which keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        """Take `[..., 2 * hidden]` gates and values to `[..., hidden]`."""
        ctx.save_for_backward(x)
        gate, value = x.chunk(2, -1)
        return nn.functional.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Return the gradients of the gates and of the values, which are made side by side."""
        (x,) = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        (gate, value), (grad_gate, grad_value) = x.chunk(2, -1), grad_x.chunk(2, -1)
        sigmoid = torch.sigmoid(gate, out=grad_gate)
        silu = torch.mul(gate, sigmoid, out=grad_value)
        torch.lerp(silu, x.new_ones(()), sigmoid, out=grad_gate).mul_(value)  # This is the slope.
        grad_x.unflatten(-1, (2, -1)).mul_(grad.unsqueeze(-2))
        return grad_x


class RotateAndShare(torch.autograd.Function):
    """Rotating queries and keys, and giving each query head its group's key and value."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor, heads: int) -> Tensor:
        """Take `[tokens, all heads, head_width]` to `[tokens, 3, heads, head_width]`.

        `angles` is `[tokens, head_width / 2]`, or has one row for all the tokens.
        """
        cos, sin = angles.cos().repeat(1, 2)[:, None], angles.sin()[:, None]
        ctx.save_for_backward(cos, sin)
        key_heads = ctx.key_heads = (qkv.shape[1] - heads) // 2
        q, k, v = qkv.split([heads, key_heads, key_heads], 1)
        out = qkv.new_empty(len(qkv), 3, heads, qkv.shape[2])
        _rotate(q, cos, sin, out[:, 0])
        groups = out.unflatten(2, (key_heads, heads // key_heads))
        groups[:, 1] = _rotate(k, cos, sin, torch.empty_like(k))[:, :, None]
        groups[:, 2] = v[:, :, None]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Add up the gradients within each group, and rotate those of queries and keys back."""
        cos, sin = ctx.saved_tensors
        tokens, _, heads, width = grad.shape
        key_heads = ctx.key_heads
        grad_qkv = grad.new_empty(tokens, heads + 2 * key_heads, width)
        grad_q, grad_k, grad_v = grad_qkv.split([heads, key_heads, key_heads], 1)
        groups = grad.unflatten(2, (key_heads, heads // key_heads))
        _rotate(grad[:, 0], cos, -sin, grad_q)
        _rotate(groups[:, 1].sum(2), cos, -sin, grad_k)
        torch.sum(groups[:, 2], 2, out=grad_v)
        return grad_qkv, None, None


class RotateInFp32(torch.autograd.Function):
    """Rotating queries and keys of half precision, with one rounding in each direction."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor) -> Tensor:
        """Rotate `[tokens, 3, heads, head_width]` by angles as `RotateAndShare` takes them."""
        cos, sin = angles.cos().repeat(1, 2)[:, None, None], angles.sin()[:, None, None]
        ctx.save_for_backward(cos, sin)
        return _rotate_in_fp32(qkv, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Rotate the gradients of the queries and keys back."""
        cos, sin = ctx.saved_tensors
        return _rotate_in_fp32(grad, cos, -sin), None


def _rotate_in_fp32(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return a copy of `[tokens, 3, heads, head_width]` with its queries and keys rotated."""
    out, wide = qkv.new_empty(qkv.shape), qkv[:, :2].float()
    out[:, :2] = _rotate(wide, cos, sin, torch.empty_like(wide))
    out[:, 2] = qkv[:, 2]
    return out


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> Tensor:
    """Rotate each head's first half with its second, into `out`. `cos` is given for both halves."""
    first, second = x.chunk(2, -1)
    out_first, out_second = torch.mul(x, cos, out=out).chunk(2, -1)
    out_first.addcmul_(second, sin, value=-1)
    out_second.addcmul_(first, sin)
    return out
