"""Attention for decoding one token at a time, with earlier keys and values kept."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqmill.nn.attention import CrossAttention, SelfAttention
from seqmill.nn.packed import Memory


class Cache:
    """The `Scope` of one decoding step.

    Its tokens are hypotheses: the same number for each sentence, sentence by sentence. All the
    hypotheses of a sentence share one copy of the memory's keys and values.
    """

    noise = None
    positions: Tensor

    def __init__(self, memory: Memory | None, readers: list[CrossAttention]) -> None:
        self._length = 0
        self._past: dict[SelfAttention, Tensor] = {}  # [hypotheses, 2, heads, length, head_width]
        self._memory: dict[CrossAttention, Tensor] = {}  # the same, with a row for each sentence
        self._mask: Tensor | None = None
        if memory is not None:
            mask = memory.layout.key_mask()
            self._mask = None if mask is None else mask[:, None]
            for layer in readers:
                kv = memory.layout.pad(layer.project(memory.states))
                self._memory[layer] = kv.movedim(2, 0).contiguous()

    def advance(self, device: torch.device) -> None:
        """Begin the next step."""
        self.positions = torch.full((1,), self._length, device=device)
        self._length += 1

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on from these hypotheses, which belong to these sentences (None: to all)."""
        self._past = {layer: kv.index_select(0, hypotheses) for layer, kv in self._past.items()}
        if sentences is not None:
            self._memory = {
                layer: kv.index_select(0, sentences) for layer, kv in self._memory.items()
            }
            if self._mask is not None:
                self._mask = self._mask.index_select(0, sentences)

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        kv = qkv[:, 1:, :, None]
        if layer in self._past:
            kv = torch.cat((self._past[layer], kv), 3)
        self._past[layer] = kv
        return scaled_dot_product_attention(qkv[:, 0, :, None], kv[:, 0], kv[:, 1])[:, :, 0]

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        kv = self._memory[layer]
        queries = queries.unflatten(0, (len(kv), -1)).transpose(1, 2)
        out = scaled_dot_product_attention(queries, kv[:, 0], kv[:, 1], attn_mask=self._mask)
        return out.transpose(1, 2).flatten(0, 1)
