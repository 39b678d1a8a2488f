"""The recipe keys of `task=elmo`, and how they become a shape."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from seqmill.models.elmo import CharacterConfig, ElmoConfig
from seqmill.recipe.schema import ModelSection, Recipe, ValidSection
from seqmill.recipe.section import Length, Name, Numbers, Rate, Section, setting
from seqmill.tasks.common.documents import TextDataSection
from seqmill.tasks.common.shape import Width
from seqmill.tasks.common.wordlist import WordSection
from seqmill.utils.errors import InputError

_PUBLISHED_FILTERS = [32, 32, 64, 128, 256, 512, 1024]
_LSTM = ("layers", "width", "cell", "cell_clip", "output_clip", "skips")


class Preset(NamedTuple):
    width: int
    cell: int
    filters: list[int]
    highways: int


# The last three are the published models' shapes. With each, the least corpus it is chosen for.
_PRESETS = {
    "tiny": (Preset(128, 256, [16, 32, 48, 64, 96], 1), 0),
    "small": (Preset(128, 1024, _PUBLISHED_FILTERS, 1), 1e7),
    "medium": (Preset(256, 2048, _PUBLISHED_FILTERS, 1), 1e8),
    "base": (Preset(512, 4096, _PUBLISHED_FILTERS, 2), 5e8),
}


class SentenceDataSection(TextDataSection):
    max_length: Length | None = setting(
        None, "The window: tokens of a lane in each update. Default: 20."
    )


class ElmoModelSection(ModelSection):
    preset: Literal["tiny", "small", "medium", "base"] | None = setting(
        None, "Sets `width`, `cell`, `filters` and `highways`. Default: from the data."
    )
    layers: PositiveInt | None = setting(None, "LSTMs in each direction. Default: 2.")
    width: Width | None = setting(None, "Of a word's vector, and of each LSTM's projection.")
    cell: Width | None = setting(None, "Of an LSTM's cell.")
    cell_clip: NonNegativeFloat | None = setting(None, "Its limit; 0 is none. Default: 3.")
    output_clip: NonNegativeFloat | None = setting(None, "The projection's. Default: 3.")
    skips: bool | None = setting(None, "Add a later LSTM's input to its output. Default: true.")
    input: Literal["characters", "words"] | None = setting(
        None, "A character CNN, or word embeddings. Default: `characters`."
    )
    filters: Numbers | None = setting(None, "How many span 1, 2, 3 and so on characters.")
    highways: NonNegativeInt | None = setting(None, "Highway layers after the filters.")
    dropout: Rate | None = setting(None, "On each LSTM's input, and on the top. Default: 0.1.")

    def resolved(self, tokens: int, origin: ElmoConfig | None) -> Self:
        """Every key filled in: as given, else by the preset, the origin, or the corpus size."""
        name = self.preset
        if origin is None and name is None:
            name = [name for name, (_, least) in _PRESETS.items() if tokens >= least][-1]  # type: ignore[assignment]
        shape: dict[str, Any] = _PRESETS[name][0]._asdict() if name else {}
        if self.input == "words" or (origin and not origin.characters):
            if self.filters or self.highways is not None:
                raise InputError("model.filters and model.highways are for model.input=characters")
            shape |= {"filters": None, "highways": None}
        section = self.filled(shape | {"preset": name})
        if origin is None:
            usual = {key: ElmoConfig.model_fields[key].default for key in _LSTM[3:]}
            return section.filled(usual | {"layers": 2, "input": "characters", "dropout": 0.1})
        fixed = origin.model_dump(include=set(_LSTM)) | {"input": "words"}
        if cnn := origin.characters:
            counts = [count for _, count in cnn.filters]
            fixed |= {"input": "characters", "filters": counts, "highways": cnn.highways}
        for key, value in fixed.items():
            if getattr(section, key) not in (None, value):
                raise InputError(
                    f"model.{key} would be {getattr(section, key)}, but the weights that the run "
                    f"starts from have {value}"
                )
        return section.filled(fixed | {"dropout": origin.dropout})

    def config(self, vocab_size: int, origin: ElmoConfig | None) -> ElmoConfig:
        """The architecture of a resolved section."""
        cnn = origin.characters if origin else None
        if origin is None and self.filters:
            if len(self.filters) > CharacterConfig.model_fields["word_length"].default:
                raise InputError("model.filters lists spans that are longer than any word")
            cnn = CharacterConfig(filters=[*enumerate(self.filters, 1)], highways=self.highways)
        shape = self.model_dump(include={*_LSTM, "dropout"})
        return ElmoConfig(vocab_size=vocab_size, characters=cnn, **shape)


class SamplingSection(Section):
    samples: NonNegativeInt | None = setting(
        None, "Negatives of the sampled softmax; 0 is the full one. Default: from the vocabulary."
    )


class ElmoValidSection(ValidSection):
    metric: Name = setting("loss", "Chooses the best model: `loss` or `perplexity`.")
    max_examples: PositiveInt | None = setting(None, "Validate on only this many first sentences.")


class ElmoRecipe(Recipe):
    data: SentenceDataSection = SentenceDataSection()
    tokenizer: WordSection = WordSection()
    model: ElmoModelSection = ElmoModelSection()
    valid: ElmoValidSection = ElmoValidSection()
    loss: SamplingSection = SamplingSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (*Recipe.evaluation_keys, "data.max_length")
