"""Attention over whole packed sequences: variable-length on CUDA, padded elsewhere."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqmill.nn.attention import CrossAttention, SelfAttention
from seqmill.nn.dropout import Dropout
from seqmill.nn.layout import Layout

# Up to this many keys, a CPU does plain batched products faster than its fused kernel.
_SHORT = 128


class Memory(NamedTuple):
    """What a decoder attends to: sequence i of its batch reads sequence i of this."""

    states: Tensor  # [tokens, width]
    layout: Layout


@dataclass(frozen=True)
class PackedAttention:
    """The `Scope` of whole sequences, none of which sees another."""

    layout: Layout
    memory: Memory | None = None

    @property
    def positions(self) -> Tensor:
        return self.layout.positions

    @property
    def segments(self) -> Tensor | None:
        return self.layout.segments

    @property
    def dropout_keys(self) -> Tensor | None:
        return self.layout.dropout_keys

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        if has_varlen_kernel(qkv) and not layer.dropout.active(self.dropout_keys):
            q, k, v = qkv.unbind(1)
            return self._varlen(q, k, v, self.layout, layer.causal)
        q, k, v = self.layout.pad(qkv)
        return self._padded(q, k, v, self.layout, layer.causal, layer.dropout)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        assert self.memory is not None, "a stack with cross-attention needs a memory"
        kv, source = layer.project(self.memory.states), self.memory.layout
        if has_varlen_kernel(kv) and not layer.dropout.active(self.dropout_keys):
            k, v = kv.unbind(1)
            return self._varlen(queries, k, v, source, causal=False)
        k, v = source.pad(kv)
        return self._padded(self.layout.pad(queries), k, v, source, False, layer.dropout)

    def _varlen(self, q: Tensor, k: Tensor, v: Tensor, source: Layout, causal: bool) -> Tensor:
        from torch.nn.attention import varlen  # Slow to import, and of no use on a CPU.

        out = varlen.varlen_attn(
            q,
            k,
            v,
            self.layout.bounds,
            source.bounds,
            self.layout.longest,
            source.longest,
            window_size=(-1, 0) if causal else (-1, -1),
        )
        assert isinstance(out, Tensor)
        return out

    def _padded(
        self, q: Tensor, k: Tensor, v: Tensor, source: Layout, causal: bool, dropout: Dropout
    ) -> Tensor:
        """`q`, `k` and `v` are `[heads, sequences, length, head_width]`."""
        # Padding comes last, so a causal mask already hides it from every real query.
        mask = None if causal else source.key_mask()
        if self.dropout_keys is not None and dropout.active(self.dropout_keys):
            kept = self.layout.pad(dropout.head_masks(self.dropout_keys, len(q), source.longest))
            out = (_weights(q, k, mask, causal) * kept).to(v.dtype) @ v
        elif q.is_cpu and source.longest <= _SHORT:
            # Products this small are slower in half precision.
            with torch.autocast("cpu", enabled=False):
                q, k, wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
                out = (_weights(q, k, mask, causal) @ wide).to(v.dtype)
        else:
            mask = None if mask is None else mask[None]
            out = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
        return self.layout.unpad(out)


@dataclass(frozen=True)
class CaptureAttention(PackedAttention):
    """Also keeps each cross-attention layer's `[sequences, longest, longest source]` weights."""

    seen: list[Tensor] = field(default_factory=list)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        assert self.memory is not None
        source = self.memory.layout
        k, v = source.pad(layer.project(self.memory.states))
        weights = _weights(self.layout.pad(queries), k, source.key_mask(), causal=False)
        self.seen.append(weights.float().mean(0))
        return self.layout.unpad(weights.to(v.dtype) @ v)


@dataclass(frozen=True)
class Prefill(PackedAttention):
    """Also keeps each self-attention layer's `[sequences, 2, heads, longest, head_width]` keys
    and values."""

    kept: dict[SelfAttention, Tensor] = field(default_factory=dict)

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        self.kept[layer] = self.layout.pad(qkv[:, 1:]).movedim(2, 0)
        return super().attend_self(layer, qkv)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if causal:
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    bias = q.new_zeros(()) if mask is None else torch.where(mask, q.new_zeros(()), -torch.inf)
    return torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)


def has_varlen_kernel(x: Tensor) -> bool:
    """Whether FlashAttention takes heads like those in the last dimension of `x`."""
    return (
        x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.shape[-1] % 8 == 0
        and x.shape[-1] <= 128
        and _has_flash(x.device)
    )


@cache
def _has_flash(device: torch.device) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)
