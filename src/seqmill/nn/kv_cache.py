"""The KV cache: attention for decoding one token at a time, with earlier keys and values kept."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from seqmill.nn.attention import CrossAttention, SelfAttention
from seqmill.nn.packed import EncoderOutput, Prefill

_SPARE_STEPS = 8  # A full cache grows by room for at least this many steps.


class KVCache:
    """The `AttentionContext` of one decoding step, with the keys and values of the steps before.

    A step has one token for each hypothesis. Every sentence has equally many hypotheses, and they
    are numbered sentence by sentence. They share the sentence's keys and values: those of its
    encoder output, and a slot for each token of every hypothesis that it has had. A mask shows each
    hypothesis only its own ancestors' slots, so reordering a beam copies nothing but the mask.

    Call `advance` before each step's forward pass, and `select` between steps.
    """

    dropout_keys = None
    segments = None
    positions: Tensor

    def __init__(self, memory: EncoderOutput | None, readers: list[CrossAttention]) -> None:
        """Project the encoder output, if any, for each cross-attention layer in `readers`."""
        self._steps = 0
        self._sentence_count = 0
        self._used_slots = 0
        # Both map a layer to its keys and values, as [sentences, 2, heads, slots, head_width].
        self._self_kv: dict[SelfAttention, Tensor] = {}
        self._memory_kv: dict[CrossAttention, Tensor] = {}
        self._ancestors = torch.empty(0)  # [hypotheses, used slots]: true where one may attend
        # Both masks are added to the attention scores. None hides nothing.
        self._self_mask: Tensor | None = None
        self._memory_mask: Tensor | None = None
        self._first_positions: Tensor | None = None  # [sentences], if they began with prompts
        if memory is not None:
            visible = memory.layout.key_mask()
            if visible is not None:
                self._memory_mask = _to_additive_mask(visible[:, None])
            for layer in readers:
                # [2, heads, sentences, longest source, head_width]
                kv = memory.layout.pad(layer.project(memory.states))
                self._memory_kv[layer] = kv.movedim(2, 0).contiguous()

    def resume(self, prompts: Prefill) -> None:
        """Start from the keys and values of prompts that have been run through the decoder.

        Each prompt's last token is left out, because the first step takes it as its input.
        """
        real = prompts.layout.real
        self._self_kv = dict(prompts.kept)
        self._first_positions = real.sum(1) - 1
        self._sentence_count, self._used_slots = real.shape
        slots = torch.arange(self._used_slots, device=real.device)
        self._ancestors = slots < self._first_positions[:, None]

    def advance(self, hypotheses: int, device: torch.device) -> None:
        """Begin a step with this many hypotheses in all. The first has one for each sentence."""
        if not self._sentence_count:
            self._sentence_count = hypotheses
        beam = hypotheses // self._sentence_count
        # Of the `beam` slots that its sentence gains, each hypothesis sees only its own.
        new_slots = torch.eye(beam, dtype=torch.bool, device=device).repeat(self._sentence_count, 1)
        if self._used_slots:
            self._ancestors = torch.cat((self._ancestors, new_slots), 1)
        else:
            self._ancestors = new_slots
        self.positions = torch.full((1,), self._steps, device=device)
        if self._first_positions is not None:
            self.positions = self.positions + self._first_positions.repeat_interleave(beam)
        self._steps += 1
        self._used_slots += beam
        # With no prompts and one hypothesis a sentence, every slot is an ancestor's.
        if self._used_slots > self._steps:
            visible = self._ancestors.view(self._sentence_count, 1, beam, -1)
            self._self_mask = _to_additive_mask(visible)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep the hypotheses at these indices, which may repeat, for the next step.

        `sentences` has the indices of the sentences that they belong to, or is None if all stay.
        """
        self._ancestors = self._ancestors.index_select(0, hypotheses)
        if sentences is None:
            return
        self._sentence_count = len(sentences)
        self._self_kv = {
            layer: kv.index_select(0, sentences) for layer, kv in self._self_kv.items()
        }
        self._memory_kv = {
            layer: kv.index_select(0, sentences) for layer, kv in self._memory_kv.items()
        }
        if self._memory_mask is not None:
            self._memory_mask = self._memory_mask.index_select(0, sentences)
        if self._first_positions is not None:
            self._first_positions = self._first_positions.index_select(0, sentences)

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        """Cache this step's keys and values, and attend from each hypothesis to its ancestors."""
        # [hypotheses, 2, heads, head_width] -> [sentences, 2, heads, beam, head_width]
        new_kv = qkv[:, 1:].unflatten(0, (self._sentence_count, -1)).movedim(1, 3)
        beam = new_kv.shape[3]
        kv = self._self_kv.get(layer, new_kv[:, :, :, :0])
        start = self._used_slots - beam
        if kv.shape[3] < self._used_slots:
            capacity = start + max(_SPARE_STEPS * beam, start // 2)
            grown = new_kv.new_empty(*new_kv.shape[:3], capacity, new_kv.shape[4])
            grown[:, :, :, :start] = kv[:, :, :, :start]
            kv = self._self_kv[layer] = grown
        kv[:, :, :, start : self._used_slots] = new_kv
        return _attend(qkv[:, 0], kv[:, :, :, : self._used_slots], self._self_mask)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        """Attend from each hypothesis to the cached keys and values of its encoder output."""
        return _attend(queries, self._memory_kv[layer], self._memory_mask)


def _to_additive_mask(visible: Tensor) -> Tensor:
    """Return a mask to add to attention scores: 0 where `visible` is true, and -inf elsewhere."""
    return torch.where(visible, 0.0, -torch.inf)


def _attend(queries: Tensor, kv: Tensor, mask: Tensor | None) -> Tensor:
    """Attend from each hypothesis to its sentence's keys and values, under an additive mask.

    `queries` and the result are `[hypotheses, heads, head_width]`, and `kv` is
    `[sentences, 2, heads, slots, head_width]`.
    """
    # A sentence's hypotheses stand where a sequence's positions would.
    queries = queries.unflatten(0, (len(kv), -1)).transpose(1, 2)  # [sentences, heads, beam, ...]
    mask = None if mask is None else mask.to(queries.dtype)
    out = scaled_dot_product_attention(queries, kv[:, 0], kv[:, 1], attn_mask=mask)
    return out.transpose(1, 2).flatten(0, 1)
