"""The recipe keys of `task=songnet`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from seqmill.recipe.schema import Recipe, ValidSection
from seqmill.recipe.section import Fraction, Name, Numbers, Section, setting
from seqmill.tasks.common.documents import TextDataSection
from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.common.wordlist import WordSection
from seqmill.utils.numbers import (
    Rows,
)


class PoemDataSection(TextDataSection):
    """The `data.*` keys of poems, and of other text to pre-train on."""

    kind: Literal["poems", "text"] = setting(
        "poems",
        "The files hold `poems`, or any `text` to pre-train on, which is cut into verses at its "
        "punctuation.",
    )
    min_length: Rows = setting(
        1, "Leave out training poems that have fewer tokens than this, special tokens included."
    )
    overlong: Literal["auto", "drop"] = setting(
        "auto",
        "A training poem over `data.max_length` is left out. `auto` refuses a corpus that has "
        "many, and `drop` does not.",
    )
    reveal: Annotated[float, Field(ge=0, le=1)] = setting(
        0.2, "The mean share of a poem's tokens that its template reveals in training."
    )


class SongNetModelSection(TransformerSection):
    """The `model.*` keys of a SongNet."""

    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 384, 0),
        "small": Preset(3, 256, 4, 768, 1e6),
        "medium": Preset(6, 512, 8, 2048, 3e7),
        "base": Preset(12, 768, 12, 3072, 3e8),
        "big": Preset(24, 1024, 16, 4096, 3e9),
    }
    components: ClassVar[Mapping[str, Any]] = {"positions": "rotary", "activation": "gelu"}

    softmax: Literal["full", "adaptive"] | None = setting(
        None, "The kind of softmax over the vocabulary. Default: `full`."
    )
    cutoffs: Numbers | None = setting(
        None,
        "The token ids at which an adaptive softmax's clusters begin. "
        "Default: as many of `2000,10000,50000` as suit the vocabulary.",
    )


class SmoothingSection(Section):
    """The `loss.*` keys of a SongNet."""

    smoothing: Fraction | None = setting(
        None,
        "Label smoothing of the cross-entropy loss. "
        "Default: 0.1; an adaptive softmax can have none.",
    )


class PoemValidSection(ValidSection):
    """The `valid.*` keys of a model that is validated by writing to the forms of poems."""

    metric: Name = setting(
        "loss", "The metric that chooses the best model: `loss`, or any that validation reports."
    )
    top_k: Rows = setting(
        32, "Validation samples its poems among this many likeliest tokens; 1 is greedy search."
    )
    constrain: bool = setting(
        False, "Force validation's poems to follow their templates, as `generate` does."
    )
    rhyme: bool = setting(False, "Force validation's poems to follow their templates and to rhyme.")
    marks: bool = setting(
        True, "Validation's templates reveal each punctuation mark, and not just where one goes."
    )


class SongNetRecipe(TransformerRecipe):
    """The recipe of `task=songnet`."""

    data: PoemDataSection = PoemDataSection()
    tokenizer: WordSection = WordSection()
    model: SongNetModelSection = SongNetModelSection()
    valid: PoemValidSection = PoemValidSection()
    loss: SmoothingSection = SmoothingSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("seed", "data.kind", "valid.top_k", "valid.constrain", "valid.rhyme", "valid.marks"),
    )
