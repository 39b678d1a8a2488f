"""`task=elmo`: a forward and a backward language model, whose layers are contextual vectors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from seqmill.core.pooling import Embedder, EmbeddingOptions
from seqmill.core.task import Setup, Task
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import WordTokenizer, count_words
from seqmill.models.elmo import BiLm, ElmoConfig
from seqmill.nn.loss import projected_cross_entropy
from seqmill.nn.lstm import ProjectedLstm
from seqmill.nn.sampled_softmax import sampled_cross_entropy
from seqmill.tasks.common.transformer import perplexity
from seqmill.tasks.common.warm_start import load_and_resize
from seqmill.tasks.elmo.predictor import Reader
from seqmill.tasks.elmo.reading import SPECIAL_TOKENS, Sentences, read_vocabulary
from seqmill.tasks.elmo.recipe import ElmoRecipe
from seqmill.tasks.elmo.windows import Passages, WindowInputs, Windows
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log

_WINDOW, _MOST_SAMPLES, _LEAST_SAMPLES = 20, 8192, 256


class ElmoSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    elmo: ElmoConfig


class Elmo(Task):
    recipe_type = ElmoRecipe
    metrics: ClassVar[Mapping[str, bool]] = {"loss": False, "perplexity": False}
    why_whole = "ELMo's LSTMs carry a state from each update to the next"
    tokenizer: WordTokenizer

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        stored = ElmoSettings.model_validate(settings)
        super().__init__(stored.model_dump(mode="json"), tokenizer)
        self.config, self.stream_width = stored.elmo, stored.elmo.state_width
        if not isinstance(tokenizer, WordTokenizer) or self.config.vocab_size not in (
            0,
            tokenizer.size,
        ):
            raise ValueError(f"the model needs a list of {self.config.vocab_size} words")

    @classmethod
    def setup(cls, recipe: ElmoRecipe, cache: Path, origin: Self | None) -> Setup:
        """Imported weights have no vocabulary, and get one as a new model does."""
        section, corpus = recipe.tokenizer, training_corpus(recipe.data, Sentences.of, cache)
        shape = origin.config if origin else None
        recipe.model.resolved(0, shape)  # Cheap checks first.
        kept = origin.tokenizer if origin and origin.config.vocab_size else None
        inherited = section.inherited(kept, recipe.model.init)
        unit = inherited.unit if inherited else section.unit or "spaces"
        counts = count_words(corpus, unit, cache)
        vocabulary = section.vocabulary(
            SPECIAL_TOKENS, unit, inherited, lambda: counts, read_vocabulary
        )
        lexicon, words = vocabulary.adding(counts), sum(counts.values())
        store = open_store(corpus, lexicon, cache)

        choices = {"data.max_length": _WINDOW, "loss.samples": _usual_samples(vocabulary.size)}
        recipe = recipe.model_copy(update={"model": recipe.model.resolved(words, shape)})
        recipe = recipe.filled(choices | {"tokenizer.unit": unit})
        window, samples = recipe.data.max_length or _WINDOW, recipe.loss.samples or 0
        if samples > vocabulary.size // 2:
            raise InputError(
                f"loss.samples={samples} is over half the vocabulary of {vocabulary.size:,}; "
                "lower it, or set it to 0 for the full softmax"
            )
        task = cls({"elmo": recipe.model.config(vocabulary.size, shape)}, vocabulary)
        unknown = sum(counts[word] for word in lexicon.words[len(vocabulary.words) :])
        log.info(
            f"Data: {counted(len(store.places), 'sentence')} of {counted(words, 'word')}, "
            f"{unknown / words:.3%} of them unknown; a vocabulary of {vocabulary.size:,}, "
            + (f"of which the softmax samples {samples:,}" if samples else "with a full softmax")
        )
        store = replace(
            store, unknown=unknown
        )  # The lexicon has them all, and the softmax has not.
        return Setup(task, recipe, Windows(store, lexicon, task.config, window, samples))

    def validation(self, recipe: ElmoRecipe) -> Passages:
        if not self.config.vocab_size:
            raise InputError("imported weights have no softmax; train one, with model.init")
        corpus = validation_corpus(recipe, Sentences.of)
        lexicon = self.tokenizer.adding(count_words(corpus, self.tokenizer.unit, None))
        window, limit = recipe.data.max_length or _WINDOW, recipe.valid.max_examples
        store = tokenize_in_memory(corpus, lexicon)
        store = replace(store, unknown=int((store.columns[0].tokens >= self.tokenizer.size).sum()))
        return Passages(store, lexicon, self.config, window, limit)

    def build_model(self) -> BiLm:
        return BiLm(self.config)

    def initialise(self, model: BiLm, recipe: ElmoRecipe) -> None:
        model.initialise(recipe.seed)

    def inherit(self, model: BiLm, weights: Iterable[tuple[str, Tensor]]) -> None:
        model.initialise(0)  # For a softmax, if they have none.
        load_and_resize(model, weights)

    def _blocks(self, model: BiLm) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, ProjectedLstm)]

    def losses(self, model: BiLm, inputs: WindowInputs) -> dict[str, Tensor]:
        """From a state of zero, and a few steps at a time, since these rows are long."""
        _, length, rows = inputs.inputs.shape
        vectors, tops = model.embedding(inputs.words), []
        states = next(model.parameters()).new_zeros(rows, self.stream_width)
        for start in range(0, length, _WINDOW):
            top, states = _tops(model, vectors[inputs.inputs[:, start:][:, :_WINDOW]], states)
            tops.append(top)
        return _sums(model, torch.cat(tops, 1), inputs)

    def carry(
        self, model: BiLm, inputs: WindowInputs, states: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        vectors = nn.functional.embedding(inputs.inputs, model.embedding(inputs.words))
        tops, states = _tops(model, vectors, states, inputs.real, inputs.dropout_keys)
        return _sums(model, tops, inputs), states

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """A sampled loss is no likelihood, and so has no perplexity."""
        if "forward" not in means:
            return means
        each = {f"{name}_perplexity": perplexity(means[name]) for name in ("forward", "backward")}
        return {"loss": means["loss"], "perplexity": perplexity(means["loss"])} | each

    def embedder(self, model: BiLm, pooling: EmbeddingOptions, hardware: Hardware) -> Embedder:
        return Reader(model, self.tokenizer, pooling, hardware)


def _usual_samples(vocabulary: int) -> int:
    """About a sixteenth of it. A small one is quicker whole."""
    samples = min(_MOST_SAMPLES, 2 ** round(math.log2(vocabulary / 16)))
    return samples if samples >= _LEAST_SAMPLES else 0


def _tops(
    model: BiLm,
    vectors: Tensor,
    states: Tensor,
    real: Tensor | None = None,
    dropout_keys: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From `[2, time, rows, width]` to the same of the top layer, with the new states."""
    each = zip(model.directions, vectors, states.chunk(2, 1), strict=True)
    layers, reached = zip(
        *(read(x, state, real, dropout_keys) for read, x, state in each), strict=True
    )
    return torch.stack([own[-1] for own in layers]), torch.cat(reached, 1)


def _sums(model: BiLm, tops: Tensor, inputs: WindowInputs) -> dict[str, Tensor]:
    hidden = tops.flatten(1, 2).index_select(1, inputs.cells)
    weight, bias = (model.get_parameter(f"softmax.{name}") for name in ("weight", "bias"))
    if inputs.candidates is not None:
        return {
            "loss": sampled_cross_entropy(hidden.flatten(0, 1), weight, bias, inputs.candidates) / 2
        }
    forward, backward = (
        projected_cross_entropy(x, weight, targets, 0.0, bias).loss
        for x, targets in zip(hidden, inputs.targets, strict=True)
    )
    return {"loss": (forward + backward) / 2, "forward": forward, "backward": backward}
