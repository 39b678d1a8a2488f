"""`task=elmo`: a forward and a backward language model, whose layers are contextual vectors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from seqmill.core.task import Phase, Recurrence, Setup, Sums, Task
from seqmill.data.corpus import Corpus
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import Unit, WordTokenizer, count_words
from seqmill.metrics.text import perplexity
from seqmill.models.elmo import BiLm, ElmoConfig
from seqmill.nn.loss import projected_cross_entropy
from seqmill.nn.sampled_softmax import sampled_cross_entropy
from seqmill.tasks.common.warm_start import load_and_resize
from seqmill.tasks.elmo.predictor import ElmoPredictor
from seqmill.tasks.elmo.reading import SPECIAL_TOKENS, Sentences, read_vocabulary
from seqmill.tasks.elmo.recipe import ElmoRecipe
from seqmill.tasks.elmo.windows import Passages, WindowInputs, Windows
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log
from seqmill.utils.scripts import lacks_word_spaces

_LINES_TO_CHOOSE_UNIT = 1000
_DEFAULT_WINDOW = 20
_MAX_DEFAULT_SAMPLES = 8192
_MIN_DEFAULT_SAMPLES = 256  # For a vocabulary that calls for fewer, the full softmax is quicker.


class ElmoSettings(BaseModel):
    """The settings that a biLM's folder stores."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    elmo: ElmoConfig


class Elmo(Task):
    """A bidirectional LSTM language model, trained by truncated BPTT."""

    recipe_type = ElmoRecipe
    metrics: Mapping[str, bool] = {"loss": False, "perplexity": False}
    tokenizer: WordTokenizer

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        """Validate the settings, and raise a `ValueError` if the tokenizer does not fit them."""
        stored = ElmoSettings.model_validate(settings)
        super().__init__(stored.model_dump(mode="json"), tokenizer)
        self.config = stored.elmo
        vocab_size = self.config.vocab_size
        if not isinstance(tokenizer, WordTokenizer) or vocab_size not in (0, tokenizer.size):
            raise ValueError(f"the model needs a list of {vocab_size} words")

    @classmethod
    def setup(cls, recipe: ElmoRecipe, cache: Path, origin: Self | None) -> Setup:
        """Count the words, build the vocabulary, and cut the sentences into BPTT windows."""
        corpus = training_corpus(recipe.data, Sentences.of, cache)
        origin_config = origin.config if origin else None
        recipe.model.resolved(0, origin_config)  # Refuse an impossible shape before reading data.
        section = recipe.tokenizer
        # Imported weights have no vocabulary, and get one as a new model does.
        origin_vocabulary = origin.tokenizer if origin and origin.config.vocab_size else None
        inherited = section.inherited(origin_vocabulary)
        unit = inherited.unit if inherited else section.unit or _default_unit(corpus)
        counts = count_words(corpus, unit, cache)
        vocabulary = section.vocabulary(
            SPECIAL_TOKENS, unit, inherited, lambda: counts, read_vocabulary
        )
        lexicon = vocabulary.with_added_tokens(counts)
        words = sum(counts.values())
        # The lexicon has every word, so those that count as unknown are the ones the softmax lacks.
        unknown = sum(counts[word] for word in lexicon.words[len(vocabulary.words) :])
        store = replace(open_store(corpus, lexicon, cache), unknown=unknown)

        recipe = recipe.model_copy(update={"model": recipe.model.resolved(words, origin_config)})
        window = recipe.data.max_length or _DEFAULT_WINDOW
        samples = _resolve_samples(recipe.loss.samples, vocabulary.size)
        defaults = {"data.max_length": window, "loss.samples": samples, "tokenizer.unit": unit}
        recipe = recipe.filled(defaults)
        task = cls({"elmo": recipe.model.build_config(vocabulary.size, origin_config)}, vocabulary)
        softmax = f"of which the softmax samples {samples:,}" if samples else "with a full softmax"
        log.info(
            f"Data: {counted(len(store.places), 'sentence')} of {counted(words, 'word')}, "
            f"{unknown / words:.3%} of them unknown; a vocabulary of {vocabulary.size:,}, {softmax}"
        )
        train = Windows(store, lexicon, task.config, window, samples)
        return Setup(task, recipe, train, section.unused_beside(origin_vocabulary))

    def validation(self, recipe: ElmoRecipe) -> Passages:
        """Return the validation sentences as passages, or raise if the model has no softmax."""
        if not self.config.vocab_size:
            raise InputError("imported weights have no softmax; train one, with model.init")
        corpus = validation_corpus(recipe, Sentences.of)
        lexicon = self.tokenizer.with_added_tokens(count_words(corpus, self.tokenizer.unit, None))
        store = tokenize_in_memory(corpus, lexicon)
        store = replace(store, unknown=int((store.columns[0].tokens >= self.tokenizer.size).sum()))
        window = recipe.data.max_length or _DEFAULT_WINDOW
        return Passages(store, lexicon, self.config, window, recipe.valid.max_examples)

    def build_model(self) -> BiLm:
        """Build the bidirectional LSTM language model."""
        return BiLm(self.config)

    def initialise(self, model: BiLm, recipe: ElmoRecipe) -> None:
        """Draw the biLM's weights from the recipe's seed."""
        model.initialise(recipe.seed)

    def inherit(self, model: BiLm, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load existing weights over fresh ones, which remain wherever those have none."""
        model.initialise(0)  # Imported weights bring no softmax, so it needs a first value.
        load_and_resize(model, weights)

    def losses(self, model: BiLm, inputs: WindowInputs) -> Sums:
        """Return the sums of whole passages, which are read from a state of zeros."""
        # The final state is not used, so it need not be held beyond a row's end.
        output = model(inputs.grid._replace(real=None), steps_at_once=_DEFAULT_WINDOW)
        return _softmax_losses(model, output.layers[-1], inputs)

    def stateful_losses(
        self, model: BiLm, inputs: WindowInputs, states: Tensor
    ) -> tuple[Sums, Tensor]:
        """Return the sums of windows that go on from `[examples, width]` states, and new states."""
        output = model(inputs.grid, states)
        return _softmax_losses(model, output.layers[-1], inputs), output.state

    def phases(self, recipe: ElmoRecipe) -> list[Phase]:
        """Return one step of truncated BPTT."""
        phase = Phase(
            self.losses,
            self.objective,
            needs_whole_model="ELMo's LSTMs carry a state from each update to the next",
            recurrence=Recurrence(self.config.state_width, self.stateful_losses),
        )
        return [phase]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the loss with its perplexities. A sampled loss is no likelihood, and has none."""
        if "forward" not in means:
            return means
        return {
            "loss": means["loss"],
            "perplexity": perplexity(means["loss"]),
            "forward_perplexity": perplexity(means["forward"]),
            "backward_perplexity": perplexity(means["backward"]),
        }

    def predictor(self, models: Sequence[BiLm], hardware: Hardware) -> ElmoPredictor:
        """Return the predictor that runs these biLMs on lines of text."""
        return ElmoPredictor(models, self.tokenizer, hardware)


def _resolve_samples(requested: int | None, vocab_size: int) -> int:
    """Return `loss.samples`, which by default is about a sixteenth of a large vocabulary."""
    if requested is None:
        samples = min(_MAX_DEFAULT_SAMPLES, 2 ** round(math.log2(vocab_size / 16)))
        return samples if samples >= _MIN_DEFAULT_SAMPLES else 0
    if requested > vocab_size // 2:
        raise InputError(
            f"loss.samples={requested} is over half the vocabulary of {vocab_size:,}; "
            "lower it, or set it to 0 for the full softmax"
        )
    return requested


def _softmax_losses(model: BiLm, top: Tensor, inputs: WindowInputs) -> Sums:
    """Return the mean of the two directions' losses, from the `[2, time, rows, width]` top layer.

    A full softmax also gives each direction's loss by itself.
    """
    states = top.flatten(1, 2).index_select(1, inputs.cells)
    weight = model.softmax.weight
    bias = model.softmax.bias
    if inputs.candidates is not None:
        both = sampled_cross_entropy(states.flatten(0, 1), weight, bias, inputs.candidates)
        return {"loss": both / 2}
    forward, backward = (
        projected_cross_entropy(x, weight, targets, 0.0, bias).loss
        for x, targets in zip(states, inputs.targets, strict=True)
    )
    return {"loss": (forward + backward) / 2, "forward": forward, "backward": backward}


def _default_unit(corpus: Corpus) -> Unit:
    """Return `spaces`, or `characters` for text that has no spaces between its words."""
    if not lacks_word_spaces([row.cells[0] for row in islice(corpus, _LINES_TO_CHOOSE_UNIT)]):
        return "spaces"
    log.info("The text has no spaces between its words, so each character is a token")
    return "characters"
