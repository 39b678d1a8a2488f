"""The parts that a Transformer block is composed of."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqmill.nn.attention import Scope
from seqmill.nn.dropout import Dropout

Activation = Literal["relu", "gelu", "gelu_tanh", "swiglu"]
Norm = Literal["layer", "rms"]
NormPlace = Literal["pre", "post"]


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swiglu": _swiglu,
}


def make_norm(kind: Norm, width: int) -> nn.Module:
    return nn.LayerNorm(width, eps=1e-5) if kind == "layer" else nn.RMSNorm(width, eps=1e-5)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, activation: Activation, dropout: float) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[activation]
        self.up = nn.Linear(width, 2 * hidden if activation == "swiglu" else hidden)
        self.out = nn.Linear(hidden, width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        return self.out(self.dropout(self.activation(self.up(x)), scope.noise))


class Residual(nn.Module):
    """A sub-layer with its skip connection, dropout and norm."""

    def __init__(self, layer: nn.Module, norm: nn.Module, place: NormPlace, dropout: float) -> None:
        super().__init__()
        self.layer, self.norm, self.pre_norm = layer, norm, place == "pre"
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        branch = self.layer(self.norm(x) if self.pre_norm else x, scope)
        x = self.dropout(branch, scope.noise, residual=x)
        return x if self.pre_norm else self.norm(x)


class Block(nn.ModuleDict):
    """Named sub-layers, applied in order."""

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        for sublayer in self.values():
            x = sublayer(x, scope)
        return x
