"""Attention layers. They project; a `Scope` decides which keys each query meets."""

from typing import Protocol

from torch import Tensor, nn

from seqmill.nn.dropout import Dropout
from seqmill.nn.positions import Rotary


class Scope(Protocol):
    """What a stack needs to know about the tokens that pass through it.

    `nn.packed.Packed` stands for whole sequences, and `nn.cache.Cache` for one decoding step.
    """

    @property
    def positions(self) -> Tensor:
        """`[tokens]`: each token's place in its sequence."""

    @property
    def noise(self) -> Tensor | None:
        """`[tokens]`: dropout keys."""

    def attend_self(self, layer: "SelfAttention", qkv: Tensor) -> Tensor:
        """`[tokens, 3, heads, head_width]` to `[tokens, heads, head_width]`."""

    def attend_memory(self, layer: "CrossAttention", queries: Tensor) -> Tensor:
        """`[tokens, heads, head_width]` to the same shape."""


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool, rotary: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.dropout = Dropout(dropout)
        self.rotary = Rotary(width // heads) if rotary else None

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        if self.rotary is not None:
            qkv = self.rotary(qkv, scope.positions)
        return self.out(scope.attend_self(self, qkv).flatten(1))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def project(self, memory: Tensor) -> Tensor:
        """`[tokens, width]` to keys and values, `[tokens, 2, heads, head_width]`."""
        return self.kv(memory).unflatten(1, (2, self.heads, -1))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        queries = self.q(x).unflatten(1, (self.heads, -1))
        return self.out(scope.attend_memory(self, queries).flatten(1))
