"""SongNet (Li et al. 2020): a decoder that is told the form of each token that it is to write.

The template of a whole poem is its memory, with no encoder and no absolute positions. The entry for
the next token is also added to the decoder's input.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer, norm_of
from seqmill.nn.adaptive_softmax import AdaptiveSoftmax
from seqmill.nn.attention import CrossAttention
from seqmill.nn.kv_cache import KVCache
from seqmill.nn.layout import Layout
from seqmill.nn.loss import CrossEntropy
from seqmill.nn.packed import Memory, PackedAttention

PLACES = 512  # Later verses, and earlier tokens of a verse, share the last embedding.


class Slot(IntEnum):
    """The format stream's symbols. Stored models rely on their numbers."""

    WORD, RHYME, MARK, VERSE_END, END, TITLE = range(6)


class Templates(NamedTuple):
    """Each has its title's entries, and then one for each token to write."""

    # [entries, 4]: the slot; the token, if it is given, else 0; the verse; and the count-down.
    streams: Tensor
    layout: Layout
    written: Tensor  # [tokens to write]: their entries.


class TemplateEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.slots, self.verses, self.countdown = (
            nn.Embedding(size, width) for size in (len(Slot), PLACES, PLACES)
        )
        # It tells a token that is to be written from the one that has just been.
        self.given = nn.Linear(width, width, bias=False)

    def forward(self, streams: Tensor, tokens: nn.Embedding) -> Tensor:
        slots, given, verses, countdown = streams.unbind(1)
        form = self.slots(slots) + self.verses(verses) + self.countdown(countdown)
        return form + self.given(tokens(given)) * (given > 0)[:, None]


class SongNetModel(Transformer):
    """With `cutoffs`, its softmax is adaptive, and `config.tie_output` has no effect."""

    reads_memory = True

    def __init__(self, config: TransformerConfig, cutoffs: list[int]) -> None:
        super().__init__(config.model_copy(update={"tie_output": True}) if cutoffs else config)
        self.template = TemplateEmbedding(config.width)
        self.head = nn.Sequential(nn.Linear(config.width, config.width), nn.GELU(), norm_of(config))
        self.adaptive = (
            AdaptiveSoftmax(config.width, config.vocab_size, cutoffs) if cutoffs else None
        )

    @property
    def output_modules(self) -> list[nn.Module]:
        return [self.head, *([self.adaptive] if self.adaptive else super().output_modules)]

    def plan(self, templates: Templates) -> tuple[Tensor, Memory]:
        """What is added to the decoder's input for each token to write; and its memory."""
        entries = self.template(templates.streams, self.embedding)
        memory = Memory(self.decoder.embedding_norm(entries), templates.layout)
        return entries.index_select(0, templates.written), memory

    def write(self, previous: Tensor, layout: Layout, templates: Templates) -> Tensor:
        """`[tokens, width]`: the state from which each token is predicted."""
        added, memory = self.plan(templates)
        return self.decoder(self.embedding(previous) + added, PackedAttention(layout, memory))

    def log_probs(self, states: Tensor) -> Tensor:
        if self.adaptive:
            return self.adaptive.log_probs(self.head(states))
        return super().log_probs(self.head(states))

    def cross_entropy(self, states: Tensor, targets: Tensor, smoothing: float) -> CrossEntropy:
        if self.adaptive:
            return self.adaptive.cross_entropy(self.head(states), targets)
        return super().cross_entropy(self.head(states), targets, smoothing)


class SongNetDecoderState:
    """A `models.protocols.DecoderState`. Beyond a template's end, its last entry is repeated."""

    def __init__(self, model: SongNetModel, templates: Templates, layout: Layout) -> None:
        added, memory = model.plan(templates)
        readers = [layer for layer in model.decoder.modules() if isinstance(layer, CrossAttention)]
        self._model, self._cache, self._added = model, KVCache(memory, readers), added
        self._next, self._last = layout.bounds[:-1].long(), layout.bounds[1:].long() - 1

    def step(self, tokens: Tensor) -> Tensor:
        model, entries = self._model, self._next.repeat_interleave(len(tokens) // len(self._next))
        self._cache.advance(len(tokens), tokens.device)
        self._next = torch.minimum(self._next + 1, self._last)
        return model.log_probs(
            model.decoder(model.embedding(tokens) + self._added[entries], self._cache)
        )

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._cache.select(hypotheses, sentences)
        if sentences is not None:
            self._next, self._last = self._next[sentences], self._last[sentences]
