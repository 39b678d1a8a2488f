"""SongNet (Li et al. 2020): a decoder that is told the form of each token that it is to write.

The template of a whole poem is its memory, with no encoder and no absolute positions. The entry for
the next token is also added to the decoder's input.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer, build_norm
from seqmill.nn.adaptive_softmax import AdaptiveSoftmax
from seqmill.nn.batch import PackedBatch
from seqmill.nn.captured_cache import new_cache
from seqmill.nn.layered import Activations
from seqmill.nn.layout import Layout
from seqmill.nn.loss import CrossEntropy
from seqmill.nn.packed import EncoderOutput
from seqmill.nn.workspace import Room

# The size of the tables of verse numbers and of countdowns. Larger numbers share the last row.
TEMPLATE_POSITIONS = 512


class Slot(IntEnum):
    """The kinds of token that a template can ask for. Stored models rely on their numbers."""

    WORD = 0
    RHYME = 1  # The last word of a verse.
    PUNCTUATION = 2
    VERSE_END = 3
    END = 4  # The EOS token.
    TITLE = 5


class Templates(NamedTuple):
    """A batch's packed templates, each with an entry for every token of its title and its poem."""

    # [entries, 4]: the `Slot`; the token if it is revealed, or else 0; the number of the verse;
    # and the countdown to the verse's end.
    features: Tensor
    layout: Layout
    poem_entries: Tensor  # [tokens to write]: the entries that belong to no title


class TemplateEmbedding(nn.Module):
    """The sum of an embedding of each feature of a template's entry."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.slots = nn.Embedding(len(Slot), width)
        self.verses = nn.Embedding(TEMPLATE_POSITIONS, width)
        self.countdown = nn.Embedding(TEMPLATE_POSITIONS, width)
        # This projection tells a revealed token that comes next from the one just written.
        self.given = nn.Linear(width, width, bias=False)

    def forward(self, features: Tensor, token_embedding: nn.Embedding) -> Tensor:
        """Turn `[entries, 4]` features into `[entries, width]` vectors."""
        slots, revealed, verses, countdown = features.unbind(1)
        form = self.slots(slots) + self.verses(verses) + self.countdown(countdown)
        return form + self.given(token_embedding(revealed)) * (revealed > 0)[:, None]


class SongNetModel(Transformer):
    """A decoder that attends to the `Templates` in `batch.extra`."""

    reads_memory = True

    def __init__(self, config: TransformerConfig, cutoffs: list[int]) -> None:
        """Build the model. `cutoffs` make the softmax adaptive, which ignores `tie_output`."""
        super().__init__(config.model_copy(update={"tie_output": True}) if cutoffs else config)
        self.template = TemplateEmbedding(config.width)
        self.head = nn.Sequential(
            nn.Linear(config.width, config.width), nn.GELU(), build_norm(config)
        )
        self.adaptive = (
            AdaptiveSoftmax(config.width, config.vocab_size, cutoffs) if cutoffs else None
        )

    @property
    def input_modules(self) -> list[nn.Module]:
        """The token embedding and the template embedding."""
        return [self.embedding, self.template]

    def embed_inputs(self, batch: PackedBatch, encoded: Activations) -> Activations:
        """Return token embeddings plus their next template entries, and the template memory."""
        next_entries, memory = self.embed_templates(batch.extra)
        return self.embedding(batch.tokens) + next_entries, memory.states

    def memory_layout(self, batch: PackedBatch) -> Layout:
        """Return the layout of the batch's templates, which take an encoder output's place."""
        templates: Templates = batch.extra
        return templates.layout

    @property
    def head_modules(self) -> list[nn.Module]:
        """The head's transform, followed by the adaptive or the full softmax."""
        return [self.head, self.adaptive] if self.adaptive else [self.head, *super().head_modules]

    def embed_templates(self, templates: Templates) -> tuple[Tensor, EncoderOutput]:
        """Return the `[tokens to write, width]` vectors to add to the input, and the memory."""
        entries = self.template(templates.features, self.embedding)
        memory = EncoderOutput(self.decoder.embedding_norm(entries), templates.layout)
        return entries.index_select(0, templates.poem_entries), memory

    def log_probs(self, states: Tensor) -> Tensor:
        """Return log-probabilities from the head, by the adaptive or the full softmax."""
        if self.adaptive:
            return self.adaptive.log_probs(self.head(states))
        return super().log_probs(self.head(states))

    def cross_entropy(self, states: Tensor, targets: Tensor, smoothing: float) -> CrossEntropy:
        """Return the targets' cross-entropy, with label smoothing only under the full softmax."""
        if self.adaptive:
            return self.adaptive.cross_entropy(self.head(states), targets)
        return super().cross_entropy(self.head(states), targets, smoothing)


class SongNetDecoderState:
    """A SongNet's `DecoderState`. Beyond a template's end, its last entry is repeated."""

    def __init__(self, model: SongNetModel, batch: PackedBatch, room: Room | None = None) -> None:
        """Begin a poem for each of the batch's templates. The batch's own tokens are not read."""
        self._model = model
        self._entries, memory = model.embed_templates(batch.extra)
        self._cache = new_cache(model.decoder, memory, room)
        # For each poem, the rows of `_entries` that hold its next token's entry and its last one.
        self._next = batch.layout.bounds[:-1].long()
        self._last = batch.layout.bounds[1:].long() - 1

    def step(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` log-probabilities."""
        rows = self._next.repeat_interleave(len(tokens) // len(self._next))
        self._next = torch.minimum(self._next + 1, self._last)
        vectors = self._model.embedding(tokens) + self._entries[rows]
        return self._model.log_probs(self._cache.step(vectors))

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, which belong to these poems, or to all if that is None."""
        self._cache.select(hypotheses, sentences)
        if sentences is not None:
            self._next = self._next[sentences]
            self._last = self._last[sentences]
