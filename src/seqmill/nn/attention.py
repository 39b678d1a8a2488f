"""Multi-head attention layers (Vaswani et al. 2017).

A layer only makes the projections. An `AttentionContext` decides which keys each query sees and
computes the attention, so that training and cached decoding run the same layers.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from seqmill.nn import lean
from seqmill.nn.dropout import Dropout
from seqmill.nn.linear import Linear
from seqmill.nn.positions import Rotary


class AttentionContext(Protocol):
    """Everything that a stack of layers needs to know about the tokens that pass through it.

    `nn.packed.PackedAttention` is the context of whole sequences, and
    `nn.cached_attention.CachedAttention` that of one decoding step.
    """

    @property
    def positions(self) -> Tensor:
        """Each token's position in its sequence, as `[tokens]`."""

    @property
    def segments(self) -> Tensor | None:
        """Each token's segment id in a pair of texts, as `[tokens]`. None means that all are 0."""

    @property
    def dropout_keys(self) -> Tensor | None:
        """Each token's random key for dropout, as `[tokens]`. None turns dropout off."""

    def attend_self(self, layer: "SelfAttention", qkv: Tensor) -> Tensor:
        """Attend from each token to the tokens of its own sequence.

        `qkv` is `[tokens, 3, heads, head_width]`, and the result `[tokens, heads, head_width]`.
        """

    def attend_memory(self, layer: "CrossAttention", queries: Tensor) -> Tensor:
        """Attend from each token to the encoder output of its sequence.

        Both `queries` and the result are `[tokens, heads, head_width]`.
        """


class Heads(NamedTuple):
    """The numbers of query heads and of key-value heads in a layer, and the width of each head."""

    queries: int
    keys: int  # With fewer than `queries`, this is grouped-query attention (Ainslie et al. 2023).
    width: int

    @property
    def rows(self) -> list[int]:
        """The output sizes of the query, key and value projections."""
        return [count * self.width for count in (self.queries, self.keys, self.keys)]


class QueryKeyNorm(nn.Module):
    """RMSNorm of each head's query and key (QK-norm), as in Qwen3. The heads share their gains."""

    def __init__(self, heads: Heads, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.queries = nn.RMSNorm(heads.width, eps)
        self.keys = nn.RMSNorm(heads.width, eps)

    def forward(self, qkv: Tensor) -> Tensor:
        """Normalise the queries and keys of `[tokens, all heads, head_width]`, but no values."""
        queries, keys, values = qkv.split([self.heads.queries, self.heads.keys, self.heads.keys], 1)
        # Under autocast the projections have a lower precision than the gains.
        queries = self.queries(queries.to(self.queries.weight.dtype))
        keys = self.keys(keys.to(self.keys.weight.dtype))
        return torch.cat((queries.to(qkv.dtype), keys.to(qkv.dtype), values), 1)


class SelfAttention(nn.Module):
    """Multi-head self-attention, with one fused projection for queries, keys and values.

    `dropout` applies to the attention weights. `biases` says whether the fused projection, and
    then the output projection, has a bias. Any `query_key_norm` comes before the rotation.
    """

    def __init__(
        self,
        width: int,
        heads: Heads,
        dropout: float,
        causal: bool,
        rotary: Rotary | None,
        biases: tuple[bool, bool],
        query_key_norm: QueryKeyNorm | None = None,
    ) -> None:
        super().__init__()
        qkv_bias, out_bias = biases
        self.heads = heads.queries
        self.head_width = heads.width
        self.causal = causal
        self.qkv = Linear(width, sum(heads.rows), qkv_bias)
        self.out = Linear(heads.rows[0], width, out_bias)
        self.dropout = Dropout(dropout)
        self.query_key_norm = query_key_norm
        self.rotary = rotary
        self.key_heads = heads.keys  # Each serves a group of consecutive query heads.

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """Apply self-attention to `[tokens, width]`, and return the same shape."""
        qkv = self.qkv(x).unflatten(1, (-1, self.head_width))  # [tokens, all heads, head_width]
        if self.query_key_norm is not None:
            qkv = self.query_key_norm(qkv)
        qkv = self._share_and_rotate(qkv, context.positions)
        return self.out(context.attend_self(self, qkv).flatten(1))

    def _share_and_rotate(self, qkv: Tensor, positions: Tensor) -> Tensor:
        """Give every query head a key and a value, and rotate the queries and keys if need be."""
        if self.rotary is not None and lean.suits(qkv):
            return lean.RotateAndShare.apply(qkv, self.rotary.angles(positions), self.heads)
        if self.key_heads < self.heads:
            # A gather would do, but on a GPU its backward pass adds in no fixed order.
            queries, kv = qkv.split([self.heads, 2 * self.key_heads], 1)
            qkv = torch.cat((queries, kv.repeat_interleave(self.heads // self.key_heads, 1)), 1)
        qkv = qkv.unflatten(1, (3, -1))  # [tokens, 3, heads, head_width]
        if self.rotary is not None and lean.is_eager_cpu_training(qkv):
            return lean.RotateInFp32.apply(qkv, self.rotary.angles(positions))
        return qkv if self.rotary is None else self.rotary(qkv, positions)


class CrossAttention(nn.Module):
    """Multi-head attention from the decoder's tokens to the encoder output (the memory)."""

    def __init__(self, width: int, heads: int, dropout: float, memory_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = Linear(width, width)
        self.kv = Linear(memory_width, 2 * width)
        self.out = Linear(width, width)
        self.dropout = Dropout(dropout)

    def project(self, memory: Tensor) -> Tensor:
        """Return the keys and values of the encoder output, as `[tokens, 2, heads, head_width]`."""
        return self.kv(memory).unflatten(1, (2, self.heads, -1))

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """Attend from `[tokens, width]` to the context's memory, and return the same shape."""
        queries = self.q(x).unflatten(1, (self.heads, -1))  # [tokens, heads, head_width]
        return self.out(context.attend_memory(self, queries).flatten(1))
