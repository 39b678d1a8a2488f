"""The recipe keys of `task=elmo`, and how they become a model's config."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

from seqmill.models.elmo import CharacterConfig, ElmoConfig
from seqmill.recipe.schema import ModelSection, Recipe, ValidSection
from seqmill.recipe.section import Fraction, Length, Name, Section, Sizes, setting
from seqmill.tasks.common.documents import TextDataSection
from seqmill.tasks.common.shape import Width
from seqmill.tasks.common.wordlist import WordSection
from seqmill.utils.errors import InputError
from seqmill.utils.numbers import (
    Count,
    Layers,
    LayersOrZero,
    MagnitudeOrZero,
    RowsOrZero,
)

ElmoPresetName = Literal["tiny", "small", "medium", "base"]

_PUBLISHED_FILTERS = [32, 32, 64, 128, 256, 512, 1024]
_LSTM_SIZES = ("layers", "width", "cell")
_LSTM_OPTIONS = ("cell_clip", "output_clip", "skips")  # Their defaults are `ElmoConfig`'s.
_OTHER_DEFAULTS = {"layers": 2, "input": "characters", "dropout": 0.1}


class ElmoPreset(NamedTuple):
    """A named size of biLM."""

    width: int
    cell: int
    filters: list[int]
    highways: int
    words: float  # The smallest corpus for which it is the default.


# The last three are the shapes of the published models.
_PRESETS: dict[ElmoPresetName, ElmoPreset] = {
    "tiny": ElmoPreset(128, 256, [16, 32, 48, 64, 96], 1, 0),
    "small": ElmoPreset(128, 1024, _PUBLISHED_FILTERS, 1, 1e7),
    "medium": ElmoPreset(256, 2048, _PUBLISHED_FILTERS, 1, 1e8),
    "base": ElmoPreset(512, 4096, _PUBLISHED_FILTERS, 2, 5e8),
}


class SentenceDataSection(TextDataSection):
    """The `data.*` keys of sentences that are read as continuous streams."""

    max_length: Length | None = setting(
        None, "The truncated-BPTT window: the tokens of a stream in one update. Default: 20."
    )


class ElmoModelSection(ModelSection):
    """The `model.*` keys of a biLM."""

    preset: ElmoPresetName | None = setting(
        None,
        "A named model size, which sets `width`, `cell`, `filters` and `highways`. "
        "Default: from the size of the corpus.",
    )
    layers: Layers | None = setting(None, "Number of LSTMs in each direction. Default: 2.")
    width: Width | None = setting(None, "Size of a word's vector, and of each LSTM's projection.")
    cell: Width | None = setting(None, "Size of each LSTM's cell.")
    cell_clip: MagnitudeOrZero | None = setting(
        None, "Clip each LSTM's cell to this absolute value; 0 turns that off. Default: 3."
    )
    output_clip: MagnitudeOrZero | None = setting(
        None, "Clip each LSTM's projection to this absolute value; 0 turns that off. Default: 3."
    )
    skips: bool | None = setting(
        None, "Add a residual connection around every LSTM but the first. Default: true."
    )
    input: Literal["characters", "words"] | None = setting(
        None, "The input layer is a character CNN, or word embeddings. Default: `characters`."
    )
    filters: Sizes | None = setting(
        None, "Numbers of the character CNN's filters that span 1, 2, 3 and more characters."
    )
    highways: LayersOrZero | None = setting(
        None, "Number of highway layers after the character CNN's filters."
    )
    dropout: Fraction | None = setting(
        None, "Dropout on each LSTM's input, and on the top one's output. Default: 0.1."
    )

    def fewest_parameters(self) -> int:
        """Return the weights of the LSTMs and highways. Unset keys count as the smallest."""
        preset = _PRESETS[self.preset or "tiny"]
        lstms = (
            2 * (self.layers or 1) * 9 * (self.width or preset.width) * (self.cell or preset.cell)
        )
        return lstms + 2 * (self.highways or 0) * sum(self.filters or preset.filters) ** 2

    def resolved(self, words: int, origin: ElmoConfig | None) -> Self:
        """Fill in every key that is unset: from the preset, the origin, or the corpus's size.

        `origin` is the config of the weights that the run starts from. Raises if a key
        contradicts it.
        """
        preset_name = self.preset
        if origin is None and preset_name is None:
            preset_name = [name for name, preset in _PRESETS.items() if words >= preset.words][-1]
        has_cnn = self.input != "words" and (origin is None or origin.characters is not None)
        if not has_cnn and (self.filters or self.highways is not None):
            raise InputError("model.filters and model.highways are for model.input=characters")
        section = self
        if preset_name is not None:
            preset = _PRESETS[preset_name]
            sizes: dict[str, Any] = {"width": preset.width, "cell": preset.cell}
            if has_cnn:
                sizes |= {"filters": preset.filters, "highways": preset.highways}
            section = self.filled(sizes | {"preset": preset_name})
        if origin is not None:
            return section._filled_from(origin)
        defaults = {key: ElmoConfig.model_fields[key].default for key in _LSTM_OPTIONS}
        return section.filled(defaults | _OTHER_DEFAULTS)

    def build_config(self, vocab_size: int, origin: ElmoConfig | None) -> ElmoConfig:
        """Return the config that these resolved keys describe, keeping `origin`'s CNN, if any."""
        cnn = origin.characters if origin else None
        if origin is None and self.filters:
            if len(self.filters) > CharacterConfig.model_fields["word_length"].default:
                raise InputError("model.filters lists spans that are longer than any word")
            cnn = CharacterConfig(filters=list(enumerate(self.filters, 1)), highways=self.highways)
        keys = self.model_dump(include={*_LSTM_SIZES, *_LSTM_OPTIONS, "dropout"})
        return ElmoConfig(vocab_size=vocab_size, characters=cnn, **keys)

    def _filled_from(self, origin: ElmoConfig) -> Self:
        """Fill in the unset keys from an existing config, and raise if a set one contradicts it."""
        fixed = origin.model_dump(include={*_LSTM_SIZES, *_LSTM_OPTIONS}) | {"input": "words"}
        if cnn := origin.characters:
            counts = [count for _, count in cnn.filters]
            fixed |= {"input": "characters", "filters": counts, "highways": cnn.highways}
        for key, value in fixed.items():
            if getattr(self, key) not in (None, value):
                raise InputError(
                    f"model.{key} would be {getattr(self, key)}, but the weights that the run "
                    f"starts from have {value}"
                )
        return self.filled(fixed | {"dropout": origin.dropout})


class SamplingSection(Section):
    """The `loss.*` keys of a sampled softmax."""

    samples: RowsOrZero | None = setting(
        None,
        "Number of negative samples in the sampled softmax; 0 uses the full softmax. "
        "Default: from the size of the vocabulary.",
    )


class ElmoValidSection(ValidSection):
    """The `valid.*` keys of a biLM."""

    metric: Name = setting(
        "loss", "The metric that chooses the best model: `loss` or `perplexity`."
    )
    max_examples: Count | None = setting(
        None, "Validate on only this many sentences, from the start of each set."
    )


class ElmoRecipe(Recipe):
    """The recipe of `task=elmo`."""

    data: SentenceDataSection = SentenceDataSection()
    tokenizer: WordSection = WordSection()
    model: ElmoModelSection = ElmoModelSection()
    valid: ElmoValidSection = ElmoValidSection()
    loss: SamplingSection = SamplingSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (*Recipe.evaluation_keys, "data.max_length")
