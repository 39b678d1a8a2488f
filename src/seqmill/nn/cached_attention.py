"""Attention in one decoding step, over the keys and values that a `KVCache` holds.

Keys and values are `[sentences, 2, key heads, slots, head_width]`. Masks are added to attention
scores, and so hold 0 or -inf.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from seqmill.nn.attention import CrossAttention, SelfAttention

# cuDNN's kernel is left out, since it builds a plan for each new shape, as most steps have.
_GPU_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class CachedAttention:
    """The `AttentionContext` of one decoding step, which has a token for each hypothesis."""

    positions: Tensor  # [hypotheses], or [1] if they are all equal
    new_slots: Tensor | slice  # Where each sentence's hypotheses write their keys and values.
    self_kv: Mapping[SelfAttention, Tensor]  # These may have more slots than the mask does.
    self_mask: Tensor  # [sentences, 1, beam, slots]
    memory_kv: Mapping[CrossAttention, Tensor]
    memory_mask: Tensor | None  # [sentences, 1, 1, source slots], if there is a memory

    dropout_keys = None
    segments = None

    def run(self, decoder: nn.Module, vectors: Tensor) -> Tensor:
        """Take `[hypotheses, width]` token vectors through a decoder, to their final states."""
        with sdpa_kernel(_GPU_KERNELS) if vectors.is_cuda else nullcontext():
            return decoder(vectors, self)

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        """Cache this step's keys and values, and attend from each hypothesis to its ancestors."""
        kv = self.self_kv[layer]
        sentences, _, beam, slots = self.self_mask.shape
        new_kv = distinct_kv(layer, qkv).view(sentences, beam, 2, -1, layer.head_width)
        kv[..., self.new_slots, :] = new_kv.movedim(1, 3)
        return _attend(qkv[:, 0], kv[..., :slots, :], self.self_mask)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        """Attend from each hypothesis to the cached keys and values of its encoder output."""
        assert self.memory_mask is not None
        return _attend(queries, self.memory_kv[layer], self.memory_mask)


def distinct_kv(layer: SelfAttention, qkv: Tensor) -> Tensor:
    """Return `[tokens, 2, key heads, head_width]`, without the repeats for each group of heads."""
    return qkv[:, 1:, :: layer.heads // layer.key_heads]


def _attend(queries: Tensor, kv: Tensor, mask: Tensor) -> Tensor:
    """Attend from `[hypotheses, heads, head_width]` queries to their sentences' keys and values."""
    hypotheses, heads, width = queries.shape
    sentences, _, key_heads, _, _ = kv.shape
    beam, group = hypotheses // sentences, heads // key_heads
    # All the queries that share a key head stand where a sequence's positions would.
    queries = queries.view(sentences, beam, key_heads, group * width).transpose(1, 2)
    if group > 1:
        queries = queries.reshape(sentences, key_heads, beam * group, width)
        mask = mask.repeat_interleave(group, 2) if mask.shape[2] > 1 else mask
    keys, values = kv.unbind(1)
    out = scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    if group > 1:
        out = out.unflatten(2, (beam, group))
    return out.transpose(1, 2).reshape(hypotheses, heads, width)
