"""Attention for decoding one token at a time, with earlier keys and values kept."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqmill.nn.attention import CrossAttention, SelfAttention
from seqmill.nn.packed import Memory, Prefill

_SPARE_STEPS = 8  # The least room that is made at once.


class KVCache:
    """The `Scope` of one decoding step.

    Its tokens are hypotheses: the same number for each sentence, sentence by sentence. They share
    the sentence's keys and values: the memory's, and those of every hypothesis that it has had. A
    mask shows each its own ancestors, so reordering a beam copies nothing but the mask.
    """

    dropout_keys = segments = None
    positions: Tensor

    def __init__(self, memory: Memory | None, readers: list[CrossAttention]) -> None:
        self._length = self._sentences = self._used = 0
        self._past: dict[SelfAttention, Tensor] = {}  # [sentences, 2, heads, room, head_width]
        self._memory: dict[CrossAttention, Tensor] = {}  # the same, for the source
        self._ancestors = torch.empty(0)  # [hypotheses, used]
        # What is added to the scores of the source's keys, and in this step to the hypotheses'.
        self._mask: Tensor | None = None
        self._own_mask: Tensor | None = None
        self._starts: Tensor | None = None  # [sentences]: the first step's positions
        if memory is not None:
            mask = memory.layout.key_mask()
            self._mask = None if mask is None else _additive(mask[:, None])
            for layer in readers:
                kv = memory.layout.pad(layer.project(memory.states))
                self._memory[layer] = kv.movedim(2, 0).contiguous()

    def resume(self, prompts: Prefill) -> None:
        """Start from whole prompts, less each one's last token, which the first step takes."""
        layout = prompts.layout
        self._past, self._starts = dict(prompts.kept), layout.real.sum(1) - 1
        self._sentences, self._used = layout.real.shape
        places = torch.arange(self._used, device=layout.real.device)
        self._ancestors = places < self._starts[:, None]

    def advance(self, hypotheses: int, device: torch.device) -> None:
        """Begin the next step. At the first, each sentence has one hypothesis."""
        self._sentences = self._sentences or hypotheses
        each = hypotheses // self._sentences
        own = torch.eye(each, dtype=torch.bool, device=device).repeat(self._sentences, 1)
        self._ancestors = torch.cat((self._ancestors, own), 1) if self._used else own
        self.positions = torch.full((1,), self._length, device=device)
        if self._starts is not None:
            self.positions = self.positions + self._starts.repeat_interleave(each)
        self._length, self._used = self._length + 1, self._used + each
        if self._used > self._length:
            self._own_mask = _additive(self._ancestors.view(self._sentences, 1, each, -1))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on from these hypotheses, which belong to these sentences (None: to all)."""
        self._ancestors = self._ancestors.index_select(0, hypotheses)
        if sentences is not None:
            self._sentences = len(sentences)
            self._past = {x: kv.index_select(0, sentences) for x, kv in self._past.items()}
            self._memory = {x: kv.index_select(0, sentences) for x, kv in self._memory.items()}
            if self._mask is not None:
                self._mask = self._mask.index_select(0, sentences)
            if self._starts is not None:
                self._starts = self._starts.index_select(0, sentences)

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        new = qkv[:, 1:].unflatten(0, (self._sentences, -1)).movedim(1, 3)
        each, kv = new.shape[3], self._past.get(layer, new[:, :, :, :0])
        start = self._used - each
        if kv.shape[3] < self._used:
            room = start + max(_SPARE_STEPS * each, start // 2)
            old, kv = kv, new.new_empty(*new.shape[:3], room, new.shape[4])
            kv[:, :, :, :start] = old[:, :, :, :start]
            self._past[layer] = kv
        kv[:, :, :, start : self._used] = new
        return _attend(qkv[:, 0], kv[:, :, :, : self._used], self._own_mask)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        return _attend(queries, self._memory[layer], self._mask)


def _additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


def _attend(queries: Tensor, kv: Tensor, mask: Tensor | None) -> Tensor:
    queries = queries.unflatten(0, (len(kv), -1)).transpose(1, 2)
    mask = None if mask is None else mask.to(queries.dtype)
    out = scaled_dot_product_attention(queries, kv[:, 0], kv[:, 1], attn_mask=mask)
    return out.transpose(1, 2).flatten(0, 1)
