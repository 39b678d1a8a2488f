"""Attention layers. They project; a `Scope` decides which keys each query meets."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from seqmill.nn.dropout import Dropout
from seqmill.nn.linear import Linear
from seqmill.nn.positions import Rotary


class AttentionContext(Protocol):
    """What a stack needs to know about the tokens that pass through it.

    `nn.packed.Packed` stands for whole sequences, and `nn.cache.Cache` for one decoding step.
    """

    @property
    def positions(self) -> Tensor:
        """`[tokens]`: each token's place in its sequence."""

    @property
    def segments(self) -> Tensor | None:
        """`[tokens]`: which text of a pair each token belongs to. None means the first."""

    @property
    def dropout_keys(self) -> Tensor | None:
        """`[tokens]`: dropout keys."""

    def attend_self(self, layer: "SelfAttention", qkv: Tensor) -> Tensor:
        """`[tokens, 3, heads, head_width]` to `[tokens, heads, head_width]`."""

    def attend_memory(self, layer: "CrossAttention", queries: Tensor) -> Tensor:
        """`[tokens, heads, head_width]` to the same shape."""


class Heads(NamedTuple):
    queries: int
    keys: int  # If fewer, each serves a group of query heads.
    width: int

    @property
    def rows(self) -> list[int]:
        """Of the query, key and value matrices."""
        return [count * self.width for count in (self.queries, self.keys, self.keys)]


class SelfAttention(nn.Module):
    spread: Tensor | None  # For each head of the queries, keys and values, the projected one.

    def __init__(
        self,
        width: int,
        heads: Heads,
        dropout: float,
        causal: bool,
        rotary: Rotary | None,
        biases: tuple[bool, bool],
    ) -> None:
        super().__init__()
        self.heads, self.head_width, self.causal = heads.queries, heads.width, causal
        self.qkv = Linear(width, sum(heads.rows), biases[0])
        self.out = Linear(heads.rows[0], width, biases[1])
        self.dropout, self.rotary = Dropout(dropout), rotary
        own = torch.arange(heads.queries)
        shared = heads.queries + own // (heads.queries // heads.keys)
        spread = torch.cat((own, shared, shared + heads.keys))
        self.register_buffer("spread", spread if heads.keys < heads.queries else None, False)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self.head_width))
        if self.spread is not None:
            qkv = qkv.index_select(1, self.spread)
        qkv = qkv.unflatten(1, (3, -1))
        if self.rotary is not None:
            qkv = self.rotary(qkv, context.positions)
        return self.out(context.attend_self(self, qkv).flatten(1))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.q = Linear(width, width)
        self.kv = Linear(width, 2 * width)
        self.out = Linear(width, width)
        self.dropout = Dropout(dropout)

    def project(self, memory: Tensor) -> Tensor:
        """`[tokens, width]` to keys and values, `[tokens, 2, heads, head_width]`."""
        return self.kv(memory).unflatten(1, (2, self.heads, -1))

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        queries = self.q(x).unflatten(1, (self.heads, -1))
        return self.out(context.attend_memory(self, queries).flatten(1))
