"""The building blocks of a task from another package. All of `__all__` is public."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from seqmill.core.examples import Batch, Examples
from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.predictor import Predictor
from seqmill.core.results import Embedded, Hypothesis, Prompt, Scored
from seqmill.core.task import Evaluator, Phase, Sample, Setup, Task
from seqmill.data.corpus import Corpus, read_options
from seqmill.data.sequences import Ids, Sequences, spans
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import TokenStore, tokenize_in_memory
from seqmill.data.tokenizers import vocabulary
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.unusable import refuse_overlong_validation, report_rows
from seqmill.decode.options import GenerationOptions
from seqmill.models.masked import MaskedLm
from seqmill.nn.batch import PackedBatch
from seqmill.nn.dropout import Dropout
from seqmill.nn.layout import Layout
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.schema import Recipe
from seqmill.recipe.section import Section, setting
from seqmill.tasks.encoder.bert.task import Bert
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils.errors import InputError, LineError
from seqmill.utils.files import fingerprint
from seqmill.utils.rng import mix

__all__ = [
    "Batch",
    "BertEncoder",
    "BertInput",
    "BertSentences",
    "CorpusSection",
    "Dropout",
    "Embedded",
    "EmbeddingOptions",
    "Evaluator",
    "Examples",
    "GenerationOptions",
    "Hypothesis",
    "LineError",
    "Phase",
    "Predictor",
    "Prompt",
    "Recipe",
    "Sample",
    "Scored",
    "Section",
    "Setup",
    "TableExamples",
    "Tokenizer",
    "choose_tokenizer",
    "dropout_keys",
    "mix",
    "setting",
]


def choose_tokenizer(recipe: Recipe, cache: Path, origin: Task | None) -> Tokenizer:
    """Return the tokenizer of `origin`, or else the one that the `tokenizer.*` keys ask for.

    By default that is byte-level BPE, learnt from the table in `data.train`.
    """
    corpus = _find_split(recipe, "train")
    return vocabulary.choose_tokenizer(recipe, corpus, cache, origin.tokenizer if origin else None)


class TableExamples(Examples):
    """The rows of a split in any kind of table, held in memory. A subclass implements `batch`.

    `cells` has each row's texts, in the order of `data.columns`. An example's size is the number
    of tokens in its first cell.
    """

    store: TokenStore

    def __init__(self, recipe: Recipe, split: str, tokenizer: Tokenizer) -> None:
        """Read and tokenise the `train` or the `valid` split."""
        corpus = _find_split(recipe, split)
        rows = list(corpus)[: None if split == "train" else recipe.valid.max_examples]
        self.store = tokenize_in_memory(corpus, tokenizer, rows)
        self.cells = [row.cells for row in rows]
        self.digest = fingerprint(self.cells)
        self._max_length = recipe.data.max_length
        self._fit_lengths(is_training=split == "train")

    def _fit_lengths(self, is_training: bool) -> None:
        """Set the examples' sizes. A long row is cut in training, and otherwise refused."""
        lengths = np.stack([column.lengths() for column in self.store.columns])
        self.sizes = self.costs = lengths[0].clip(1, self._max_length)
        if not self._max_length:
            return
        limit = f"data.max_length={self._max_length}"
        too_long = lengths > self._max_length
        if not is_training:
            refuse_overlong_validation(self.store, too_long, limit, "raise that, or remove them")
        self.problems = report_rows(self.store, {f"over {limit}, cut to fit": too_long})

    def tokens(self, index: int, column: int = 0) -> list[int]:
        """Return one cell's token ids, cut to any `data.max_length`. A blank cell has none."""
        return self.store.columns[column][index][: self._max_length].tolist()


def dropout_keys(key: int | None, ids: Ids, lengths: Sequence[int] | None = None) -> Tensor | None:
    """Return the keys that a `Dropout` takes, from the `ids` and `key` of `Examples.batch`.

    There is one for each example or, given their `lengths`, one for each of their tokens, back to
    back. In evaluation the result is None, which turns dropout off. Put the keys in the batch's
    inputs, and apply each `Dropout` as `dropout(x, keys)` to an `x` of `[keys, width]`.
    """
    if key is None:
        return None
    rows = np.ones(len(ids), np.int64) if lengths is None else np.asarray(lengths)
    return Layout.of(rows, mix(key, ids)).dropout_keys


class BertInput(NamedTuple):
    """Some texts as a `BertEncoder` takes them: each between CLS and SEP tokens, and all packed."""

    tokens: Tensor  # [tokens]
    layout: Layout
    first_windows: Tensor  # [texts + 1]: a long text takes several of the layout's sequences.


class BertEncoder(nn.Module):
    """The encoder of a `task=bert` model without its heads, which gives a vector for each text."""

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        """Build it with new weights, from the `settings` and the `tokenizer` of that task."""
        super().__init__()
        self._bert = Bert(settings, tokenizer)
        self.width = self._bert.config.width
        self.network = self._bert.build_model()
        if not isinstance(self.network, MaskedLm):
            raise InputError(
                "model.init is an encoder that transformers runs, and this task needs one that "
                "seqmill runs itself, such as a BERT or a RoBERTa"
            )
        self.network.heads.clear()
        self.network.logits.bias = None

    def start_from(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load the BERT's weights that `Task.inherit` is given, except those of its heads."""
        names = self.network.state_dict().keys()
        self.network.load_state_dict({name: value for name, value in weights if name in names})

    def forward(self, texts: BertInput) -> Tensor:
        """Return the `[texts, width]` mean final states of what `BertSentences.pack` gave."""
        tokens, layout, first_windows = texts
        states = self.network(PackedBatch(tokens, layout)).states
        real = layout.real[:, :, None]
        windows = torch.arange(len(real), device=real.device)
        in_text = (first_windows[:-1, None] <= windows) & (windows < first_windows[1:, None])
        sums = (layout.grid(states) * real).sum(1)
        with torch.autocast(real.device.type, enabled=False):
            return in_text.to(sums.dtype) @ sums / (in_text * real.sum(1).T).sum(1, keepdim=True)

    def read(self, lines: Sequence[str]) -> Tensor:
        """Return the `[lines, width]` mean final states of plain lines, each of them read whole."""
        bert = self._bert
        windows = _Windows.of(Sequences.of(bert.tokenizer.encode(lines)), bert.max_length)
        tokens, layout, firsts = windows.pack(np.arange(len(lines)), bert.stored.markers, None)
        device = next(self.parameters()).device
        fields = (field.to(device) if isinstance(field, Tensor) else field for field in layout)
        return self(BertInput(tokens.to(device), Layout._make(fields), firsts.to(device)))


class BertSentences(TableExamples):
    """The rows of a table whose first column is a BERT's input. A subclass implements `batch`."""

    def __init__(
        self, recipe: Recipe, split: str, settings: dict[str, Any], tokenizer: Tokenizer
    ) -> None:
        """Read the `train` or `valid` split, for a `BertEncoder` of these settings."""
        self._bert = Bert(settings, tokenizer)
        super().__init__(recipe, split, tokenizer)

    def _fit_lengths(self, is_training: bool) -> None:
        """Set the examples' sizes. A long text is cut in training, and else read in windows."""
        max_length = min(self._bert.max_length, self._max_length or self._bert.max_length)
        texts = self.store.columns[0]
        if is_training:
            too_long = texts.lengths() + 2 > max_length
            self.problems = report_rows(self.store, {f"cut to {max_length} tokens": too_long})
            room = max(0, max_length - 2)
            texts = Sequences.of([texts[index][:room].tolist() for index in range(len(texts))])
        self._windows = _Windows.of(texts, max_length)
        self.sizes = self.costs = texts.lengths() + 2 * np.diff(self._windows.firsts).astype(
            np.int32
        )

    def pack(self, ids: Ids, key: int | None) -> BertInput:
        """Return the `BertEncoder`'s input, with dropout that is keyed as `Examples.batch` asks."""
        return self._windows.pack(ids, self._bert.stored.markers, key)


def _find_split(recipe: Recipe, split: str) -> Corpus:
    """Return the rows to train on, less any that are held out, or the rows to validate on."""
    if not isinstance(recipe.data, CorpusSection) or not hasattr(recipe.data, "columns"):
        raise TypeError("the recipe's `data` must be a CorpusSection with a `columns` group")
    if split == "train":
        return training_corpus(recipe.data, _find_table, None)
    return validation_corpus(recipe, _find_table)


def _find_table(data: Any, split: str) -> Corpus:
    """Return the table that `data.train` or `data.valid` names, with the task's `data.columns`."""
    files = getattr(data, split)
    if files.path is None:
        raise InputError(f"this task reads a table; name it as data.{split}=FILE")
    return Corpus.find(f"data.{split}", files, data.columns.model_dump(), read_options(data))


class _Windows(NamedTuple):
    """Texts that are each divided evenly into as few windows as fit a BERT."""

    sequences: Sequences  # One for each window.
    firsts: Ids  # [texts + 1]: the number of each text's first window.

    @classmethod
    def of(cls, texts: Sequences, max_length: int) -> "_Windows":
        """Divide texts into windows of at most `max_length` tokens, with CLS and SEP."""
        lengths = texts.lengths().astype(np.int64)
        counts = np.maximum(1, -(-lengths // max(1, max_length - 2)))
        owners = np.repeat(np.arange(len(texts)), counts)
        numbers = spans(np.zeros_like(counts), counts)
        starts = texts.ends[owners] + numbers * lengths[owners] // counts[owners]
        sequences = Sequences(texts.tokens, np.append(starts, texts.ends[-1]))
        return cls(sequences, np.cumsum([0, *counts]))

    def pack(self, ids: Ids, special_tokens: SpecialTokens, key: int | None) -> BertInput:
        """Pack the texts with these numbers, with dropout keys unless `key` is None."""
        counts = self.firsts[ids + 1] - self.firsts[ids]
        windows = spans(self.firsts[ids], counts)
        tokens, lengths = self.sequences.pack(windows, special_tokens.sep, special_tokens.cls)
        layout = Layout.of(lengths, None if key is None else mix(key, windows))
        return BertInput(
            torch.from_numpy(tokens), layout, torch.from_numpy(np.cumsum([0, *counts]))
        )
