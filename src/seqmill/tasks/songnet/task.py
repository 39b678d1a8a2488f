"""`task=songnet`: a language model that writes to a template."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from seqmill.core.task import SAMPLES, Sample, Setup, Sums
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import Unit, WordTokenizer, count_words
from seqmill.data.unusable import LONGEST_SCORED
from seqmill.metrics.text import perplexity
from seqmill.models.config import TransformerConfig
from seqmill.models.songnet import SongNetModel
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
)
from seqmill.tasks.songnet.evaluation import PoemEvaluator
from seqmill.tasks.songnet.examples import TrainingPoems, ValidPoems
from seqmill.tasks.songnet.measures import METRIC_NAMES
from seqmill.tasks.songnet.predictor import SongNetPredictor
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS, open_corpus, open_poems, read_vocabulary
from seqmill.tasks.songnet.recipe import SongNetRecipe
from seqmill.tasks.songnet.softmax import resolve_softmax
from seqmill.tasks.songnet.templates import Verses
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log
from seqmill.utils.numbers import (
    Probability,
    Rows,
)


class SongNetSettings(TransformerSettings):
    """The settings that a SongNet's folder stores."""

    cutoffs: tuple[Rows, ...] = ()  # With any, the softmax is adaptive.
    smoothing: Probability = 0.0


class SongNet(TransformerTask):
    """Writing poems and lyrics to a rigid form, with fixed text and rhymes."""

    recipe_type = SongNetRecipe
    settings_type = SongNetSettings
    default_length = 300
    metrics: Mapping[str, bool] = {
        **dict.fromkeys(("loss", "nll", "perplexity"), False),
        **dict.fromkeys(("accuracy", *METRIC_NAMES), True),
    }
    stored: SongNetSettings
    tokenizer: WordTokenizer

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        if not isinstance(tokenizer, WordTokenizer):
            raise ValueError("the model needs a list of words or characters")

    @classmethod
    def setup(cls, recipe: SongNetRecipe, cache: Path, origin: Self | None) -> Setup:
        """Build the vocabulary, tokenise the poems, and configure the model and its softmax."""
        max_length = cls._resolve_max_length(recipe, origin)
        section = recipe.tokenizer
        origin_vocabulary = origin.tokenizer if origin else None
        inherited = section.inherited(origin_vocabulary)
        unit = inherited.unit if inherited else _choose_unit(recipe)
        corpus = training_corpus(recipe.data, partial(open_corpus, unit, max_length), cache)
        count = partial(count_words, corpus, unit, cache)
        vocabulary = section.vocabulary(SPECIAL_TOKENS, unit, inherited, count, read_vocabulary)
        store = open_store(corpus, vocabulary, cache)
        train = TrainingPoems(store, vocabulary, max_length, recipe.data)

        tokens = int(train.sizes.sum())
        recipe, settings = cls._resolve_config(recipe, origin, vocabulary, tokens)
        inherited_cutoffs = list(origin.stored.cutoffs) if origin else None
        recipe = resolve_softmax(recipe, vocabulary.size, inherited_cutoffs)
        settings |= {"cutoffs": recipe.model.cutoffs or [], "smoothing": recipe.loss.smoothing}
        task = cls(settings, vocabulary)
        log.info(
            f"Data: {counted(len(train), 'poem')} of {counted(tokens, 'token')}"
            f"{describe_vocabulary(store, vocabulary)} {unit.replace('spaces', 'words')}"
        )
        recipe = recipe.filled({"tokenizer.unit": unit})
        return Setup(task, recipe, train, section.unused_beside(origin_vocabulary))

    def validation(self, recipe: SongNetRecipe) -> ValidPoems:
        """Return the validation poems, each with a fixed template."""
        max_length = self._validation_length(recipe)
        corpus = validation_corpus(recipe, partial(open_corpus, self.tokenizer.unit, max_length))
        store = tokenize_in_memory(corpus, self.tokenizer)
        section = recipe.valid
        longest = self.max_length if self.config.bounded else max(self.max_length, LONGEST_SCORED)
        return ValidPoems(store, self.tokenizer, longest, section.marks, section.max_examples)

    def losses(self, model: SongNetModel, inputs: PackedBatch) -> Sums:
        """Return the label-smoothed loss, the plain NLL, and the number of right predictions."""
        output = model(inputs._replace(label_smoothing=self.stored.smoothing))
        loss, nll, correct = output.losses["targets"]
        return {"loss": loss, "nll": nll, "accuracy": correct}

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the means that this task reports, with the perplexity of the NLL."""
        means = means | {"perplexity": perplexity(means["nll"])}
        return {name: means[name] for name in self.metrics if name in means}

    def evaluator(self, examples: ValidPoems, recipe: SongNetRecipe) -> PoemEvaluator:
        """Return an evaluator that writes and measures a poem for each validation template."""
        return PoemEvaluator(examples, self.tokenizer, recipe.valid, recipe.seed)

    def samples(
        self, model: SongNetModel, examples: ValidPoems, outputs: list[Verses], hardware: Hardware
    ) -> list[Sample]:
        """Return the first few poems that were written, each beside the one whose form it has."""

        def as_text(verses: Verses) -> str:
            """Join a poem's tokens into text, with one verse on each line."""
            return "\n".join(map(self.tokenizer.join, verses))

        return [
            Sample({"Form of": as_text(template.verses), "Written": as_text(verses)})
            for template, verses in zip(examples.templates, outputs[:SAMPLES], strict=False)
        ]

    def predictor(self, models: Sequence[SongNetModel], hardware: Hardware) -> SongNetPredictor:
        """Return a predictor that writes poems to templates with these models."""
        return SongNetPredictor(models, self.tokenizer, hardware)

    @classmethod
    def _architecture(cls, section: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the config fields of a decoder with normalised embeddings and an output bias."""
        return {
            "encoder_layers": 0,
            "decoder_layers": section.layers,
            "scale_embedding": section.positions == "sinusoidal",
            "embedding_norm": True,
            "output_bias": True,
        }

    def _build_transformer(self, config: TransformerConfig) -> SongNetModel:
        """Build a SongNet decoder, with an adaptive softmax if there are cutoffs."""
        return SongNetModel(config, list(self.stored.cutoffs))


def _choose_unit(recipe: SongNetRecipe) -> Unit:
    """Return `tokenizer.unit`, or else the unit that suits the script of the first corpus."""
    if recipe.tokenizer.unit:
        return recipe.tokenizer.unit
    first_corpus = next(iter(recipe.data.members("train").values()))
    return open_poems(first_corpus, "train").default_unit()
