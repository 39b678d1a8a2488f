"""The parts that a Transformer block is composed of."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqmill.nn.attention import AttentionContext
from seqmill.nn.dropout import Dropout
from seqmill.nn.linear import Linear
from seqmill.nn.recompute import Recomputable

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "swiglu"]
Norm = Literal["layer", "rms"]
NormPlace = Literal["pre", "post"]


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": _swiglu,
}


def make_norm(kind: Norm, width: int, eps: float) -> nn.Module:
    return nn.LayerNorm(width, eps) if kind == "layer" else nn.RMSNorm(width, eps)


class FeedForward(nn.Module):
    def __init__(
        self, width: int, hidden: int, activation: Activation, dropout: float, bias: bool
    ) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.up = Linear(width, 2 * hidden if activation == "swiglu" else hidden, bias)
        self.out = Linear(hidden, width, bias)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        return self.out(self.dropout(self.activation(self.up(x)), context.dropout_keys))


class Residual(nn.Module):
    """A sub-layer with its skip connection, dropout and norm."""

    def __init__(self, layer: nn.Module, norm: nn.Module, place: NormPlace, dropout: float) -> None:
        super().__init__()
        self.layer, self.norm, self.pre_norm = layer, norm, place == "pre"
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        branch = self.layer(self.norm(x) if self.pre_norm else x, context)
        x = self.dropout(branch, context.dropout_keys, residual=x)
        return x if self.pre_norm else self.norm(x)


class _Picked(NamedTuple):
    """All that a feed-forward layer asks of its scope."""

    dropout_keys: Tensor | None


class Block(nn.ModuleDict, Recomputable):
    """Named sub-layers, applied in order. The last treats each token by itself."""

    def forward(self, x: Tensor, context: AttentionContext, rows: Tensor | None = None) -> Tensor:
        """With `rows`, only those tokens are finished, which saves most of the work."""
        *mixing, last = self.values()
        for sublayer in mixing:
            x = sublayer(x, context)
        if rows is None:
            return last(x, context)
        picked = _Picked(None if context.dropout_keys is None else context.dropout_keys[rows])
        return last(x.index_select(0, rows), cast(AttentionContext, picked))
