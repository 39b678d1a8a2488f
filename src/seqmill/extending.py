"""What a task from another package is made of. All of `__all__` is public."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from seqmill.core.examples import Batch, Examples
from seqmill.core.results import Hypothesis, Prompt
from seqmill.core.task import Sample, Setup
from seqmill.data.corpus import Corpus, reading_of
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.models.masked import MaskedLm
from seqmill.nn.layout import Layout
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.schema import Recipe
from seqmill.recipe.section import Section, setting
from seqmill.tasks.encoder.bert.examples import SpecialTokens
from seqmill.tasks.encoder.bert.task import Bert
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint

__all__ = [
    "Batch",
    "BertEncoder",
    "BertInput",
    "BertSentences",
    "CorpusSection",
    "Examples",
    "Hypothesis",
    "Prompt",
    "Recipe",
    "Sample",
    "Section",
    "Setup",
    "Tokenizer",
    "setting",
]


class BertInput(NamedTuple):
    tokens: Tensor
    layout: Layout


class BertEncoder(nn.Module):
    """The stack of a `task=bert` model, from that task's `settings` and `tokenizer`."""

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__()
        self._bert = Bert(settings, tokenizer)
        self.width = self._bert.config.width
        self.network: Any = self._bert.build_model()
        if isinstance(self.network, MaskedLm):
            self.network.heads.clear()
            self.network.logits.bias = None

    def start_from(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take the weights that `Task.inherit` is given."""
        own = self.network.state_dict()
        self.network.load_state_dict({name: x for name, x in weights if name in own})

    def forward(self, texts: BertInput) -> Tensor:
        """`[texts, width]`: each one's mean final state. `BertSentences.pack` gives `texts`."""
        tokens, layout = texts
        states = self.network.read(tokens, layout, torch.arange(len(tokens), device=tokens.device))
        real = layout.real[:, :, None]
        return (layout.grid(states) * real).sum(1) / real.sum(1)

    def read(self, lines: Sequence[str]) -> Tensor:
        """The same for plain lines, each cut to the model's length."""
        bert, device = self._bert, next(self.parameters()).device
        column = _cut(Sequences.of(bert.tokenizer.encode(lines)), bert.length)
        tokens, layout = _packed(column, np.arange(len(lines)), bert.stored.markers, None)
        return self(BertInput(tokens.to(device), Layout(*(_to(x, device) for x in layout))))


class BertSentences(Examples):
    """A split's rows in any kind of table, held in memory. A subclass gives `batch`.

    `cells` has each row's texts, in the order of `data.columns`. The first is the sentence.
    """

    def __init__(
        self, recipe: Recipe, split: str, settings: dict[str, Any], tokenizer: Tokenizer
    ) -> None:
        """`settings` and `tokenizer` are those of the `BertEncoder`."""
        bert, data = Bert(settings, tokenizer), recipe.data
        if split == "train":
            assert isinstance(data, CorpusSection)
            rows = list(corpus := training_corpus(data, _table, None))
        else:
            rows = list(corpus := validation_corpus(recipe, _table))[: recipe.valid.max_examples]
        self.store, self.cells = (
            tokenize_in_memory(corpus, tokenizer, rows),
            [row.cells for row in rows],
        )
        length, whole = min(bert.length, data.max_length or bert.length), self.store.columns[0]
        self._column, self._markers = _cut(whole, length), bert.stored.markers
        self.sizes = self.costs = self._column.lengths() + 2
        self.problems = {f"cut to {length} tokens": int((whole.lengths() + 2 > length).sum())}
        self.digest = fingerprint(self.cells)

    def pack(self, ids: Ids, key: int | None) -> BertInput:
        """The `BertEncoder`'s input, with dropout that is keyed as `Examples.batch` asks."""
        return _packed(self._column, ids, self._markers, key)


def _table(data: Any, split: str) -> Corpus:
    files, columns = getattr(data, split), data.columns.model_dump()
    if files.path is None:
        raise InputError(f"this task reads a table; name it as data.{split}=FILE")
    return Corpus.find(f"data.{split}", files, columns, reading_of(data))


def _cut(column: Sequences, length: int) -> Sequences:
    return Sequences.of([column[n][: max(0, length - 2)].tolist() for n in range(len(column))])


def _packed(column: Sequences, ids: Ids, markers: SpecialTokens, key: int | None) -> BertInput:
    tokens, lengths = column.pack(ids, markers.sep, markers.cls)
    layout = Layout.of(lengths, None if key is None else rng.mix(key, ids))
    return BertInput(torch.from_numpy(tokens), layout)


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
