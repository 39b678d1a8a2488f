"""Attention over whole packed sequences: by FlashAttention where it can run, and else padded."""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqmill.nn import short_attention
from seqmill.nn.attention import CrossAttention, SelfAttention
from seqmill.nn.dropout import Dropout
from seqmill.nn.layout import Layout, length_groups


class EncoderOutput(NamedTuple):
    """The encoder output. Sequence i of the decoder's batch attends to sequence i of this."""

    states: Tensor  # [tokens, width]
    layout: Layout


@dataclass(frozen=True)
class PackedAttention:
    """The `AttentionContext` of a packed batch of whole sequences, none of which sees another."""

    layout: Layout
    memory: EncoderOutput | None = None

    @property
    def positions(self) -> Tensor:
        """Each token's position in its sequence, as `[tokens]`."""
        return self.layout.positions

    @property
    def segments(self) -> Tensor | None:
        """Each token's segment id in a pair of texts, as `[tokens]`. None means that all are 0."""
        return self.layout.segments

    @property
    def dropout_keys(self) -> Tensor | None:
        """Each token's random key for dropout, as `[tokens]`. None turns dropout off."""
        return self.layout.dropout_keys

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        """Attend within each sequence. `qkv` is `[tokens, 3, heads, head_width]`."""
        if has_varlen_kernel(qkv) and not layer.dropout.active(self.dropout_keys):
            q, k, v = qkv.unbind(1)
            return self._attend_varlen(q, k, v, self.layout, layer.causal)
        masks = self._dropout_masks(layer.dropout, qkv.shape[2], self.layout)
        return attend(qkv, None, (self.layout, self.layout), layer.causal, masks)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        """Attend from `[tokens, heads, head_width]` queries to the encoder output."""
        assert self.memory is not None, "a stack with cross-attention needs a memory"
        kv = layer.project(self.memory.states)  # [source tokens, 2, heads, head_width]
        key_layout = self.memory.layout
        if has_varlen_kernel(kv) and not layer.dropout.active(self.dropout_keys):
            k, v = kv.unbind(1)
            return self._attend_varlen(queries, k, v, key_layout, causal=False)
        masks = self._dropout_masks(layer.dropout, queries.shape[1], key_layout)
        return attend(queries, kv, (self.layout, key_layout), causal=False, dropout_masks=masks)

    def _attend_varlen(
        self, q: Tensor, k: Tensor, v: Tensor, key_layout: Layout, causal: bool
    ) -> Tensor:
        """Attend with FlashAttention's variable-length kernel, which needs no padding.

        `q`, `k`, `v` and the result are `[tokens, heads, head_width]`.
        """
        from torch.nn.attention import varlen  # It is slow to import, and of no use on a CPU.

        out = varlen.varlen_attn(
            q,
            k,
            v,
            self.layout.bounds,
            key_layout.bounds,
            self.layout.longest,
            key_layout.longest,
            window_size=(-1, 0) if causal else (-1, -1),
        )
        assert isinstance(out, Tensor)
        return out

    def _dropout_masks(self, dropout: Dropout, heads: int, key_layout: Layout) -> Tensor | None:
        """Return the masks of a layer's attention weights, or None if it drops nothing."""
        if self.dropout_keys is None or not dropout.active(self.dropout_keys):
            return None
        return dropout.head_masks(self.dropout_keys, heads, key_layout.longest)


@dataclass(frozen=True)
class CaptureAttention(PackedAttention):
    """A `PackedAttention` that also records the weights of each cross-attention layer."""

    # Each layer adds the mean over its heads, as [sequences, longest, longest source].
    seen: list[Tensor] = field(default_factory=list)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        """Attend to the encoder output without dropout, and append the weights to `seen`."""
        assert self.memory is not None
        key_layout = self.memory.layout
        k, v = key_layout.pad(layer.project(self.memory.states))
        q = self.layout.pad(queries)
        weights = _attention_weights(q, k, key_layout.key_mask(), causal=False)
        self.seen.append(weights.float().mean(0))
        return self.layout.unpad(weights.to(v.dtype) @ v)


def attend(
    x: Tensor,
    kv: Tensor | None,
    layouts: tuple[Layout, Layout],
    causal: bool,
    dropout_masks: Tensor | None,
) -> Tensor:
    """Attend by padding the sequences, and return a packed `[tokens, heads, head_width]` result.

    `x` holds queries of that shape, and `kv` is `[key tokens, 2, heads, head_width]`. Without `kv`,
    `x` holds all three, as `[tokens, 3, heads, head_width]`. `layouts` are those of the queries and
    the keys. `dropout_masks` multiply the attention weights, and are `[tokens, heads, most keys]`.
    """
    groups = _groups(*(side.lengths for side in layouts)) if x.is_cpu else []
    if not groups:
        return _attend_padded(x, kv, layouts, causal, dropout_masks)
    queries, keys = ([len(group[side].positions) for group in groups] for side in (0, 1))
    absent = [None] * len(groups)
    parts = zip(
        x.split(queries),
        absent if kv is None else kv.split(keys),
        groups,
        absent if dropout_masks is None else dropout_masks.split(queries),
        strict=True,
    )
    outputs = []
    for own_x, own_kv, group, masks in parts:
        own_masks = None if masks is None else masks[:, :, : group[1].longest]
        outputs.append(_attend_padded(own_x, own_kv, group, causal, own_masks))
    return torch.cat(outputs)


@lru_cache(maxsize=16)  # Every block of a stack asks the same.
def _groups(of_queries: bytes, of_keys: bytes) -> list[tuple[Layout, Layout]]:
    """Return the layouts of the groups of like length in a batch, or none if it is one group.

    A CPU pays for all padding, whose share of attention grows with the square of the length.
    """
    lengths, key_lengths = (np.frombuffer(x, np.int64) for x in (of_queries, of_keys))
    spans = length_groups(np.maximum.accumulate(np.maximum(lengths, key_lengths)))
    if len(spans) == 1:
        return []
    return [(Layout.of(lengths[span]), Layout.of(key_lengths[span])) for span in spans]


def _attend_padded(
    x: Tensor,
    kv: Tensor | None,
    layouts: tuple[Layout, Layout],
    causal: bool,
    dropout_masks: Tensor | None,
) -> Tensor:
    """Return the result of `attend`, with all the sequences padded to the longest."""
    layout, key_layout = layouts
    if x.is_cpu and key_layout.longest <= short_attention.MAX_KEYS:
        return short_attention.attend_short(x, kv, layouts, causal, dropout_masks)
    q, k, v = layout.pad(x) if kv is None else (layout.pad(x), *key_layout.pad(kv))
    # Padding comes last, so a causal mask already hides it from every real query.
    mask = None if causal else key_layout.key_mask()
    if dropout_masks is None:
        mask = None if mask is None else mask[None]
        out = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
    else:
        # A fused kernel would draw dropout masks of its own, which no key determines.
        out = (_attention_weights(q, k, mask, causal) * layout.pad(dropout_masks)).to(v.dtype) @ v
    return layout.unpad(out)


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Return `softmax(q @ k.T / sqrt(head_width))`, as `[..., queries, keys]`.

    Keys get no weight where `mask` is false. If `causal`, a triangular mask takes its place.
    """
    if causal:
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    bias = q.new_zeros(()) if mask is None else torch.where(mask, q.new_zeros(()), -torch.inf)
    return torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)


def has_varlen_kernel(x: Tensor) -> bool:
    """Return whether FlashAttention supports the device, dtype and head width of `x`."""
    return (
        x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.shape[-1] % 8 == 0
        and x.shape[-1] <= 128
        and _has_flash_attention(x.device)
    )


@cache
def _has_flash_attention(device: torch.device) -> bool:
    """Return whether PyTorch was built with FlashAttention, and this GPU is Ampere or newer."""
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)
