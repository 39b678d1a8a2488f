"""The recipe keys of `task=songnet`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from seqmill.recipe.schema import Recipe, ValidSection
from seqmill.recipe.section import Name, Numbers, Rate, Section, setting
from seqmill.tasks.common.documents import TextDataSection
from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.common.wordlist import WordSection


class PoemDataSection(TextDataSection):
    kind: Literal["poems", "text"] = setting(
        "poems", "`text` is any text to pre-train on, which is cut into verses at its punctuation."
    )
    min_length: PositiveInt = setting(1, "Shorter examples are left out; markers count.")
    reveal: Annotated[float, Field(ge=0, le=1)] = setting(
        0.2, "The mean share of a poem's tokens that its template gives away in training."
    )


class SongNetModelSection(TransformerSection):
    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 384, 0),
        "small": Preset(3, 256, 4, 768, 1e6),
        "medium": Preset(6, 512, 8, 2048, 3e7),
        "base": Preset(12, 768, 12, 3072, 3e8),
        "big": Preset(24, 1024, 16, 4096, 3e9),
    }
    standard: ClassVar[Mapping[str, Any]] = {"positions": "rotary", "activation": "gelu"}

    softmax: Literal["full", "adaptive"] | None = setting(None, "Default: `full`.")
    cutoffs: Numbers | None = setting(
        None, "Where an adaptive softmax's clusters begin. Default: `2000,10000,50000`, as fit."
    )


class SmoothingSection(Section):
    smoothing: Rate | None = setting(
        None, "Label smoothing. Default: 0.1; an adaptive softmax can have none."
    )


class PoemValidSection(ValidSection):
    metric: Name = setting(
        "loss", "Chooses the best model: `loss`, or another that validation reports."
    )
    top_k: PositiveInt = setting(
        32, "Poems are sampled among this many tokens; 1 is greedy search."
    )
    constrain: bool = setting(False, "Hold them to their form, as `generate` does.")
    rhyme: bool = setting(False, "Hold them to form and rhyme.")
    marks: bool = setting(True, "If false, a template says where punctuation is, but not which.")


class SongNetRecipe(TransformerRecipe):
    data: PoemDataSection = PoemDataSection()
    tokenizer: WordSection = WordSection()
    model: SongNetModelSection = SongNetModelSection()
    valid: PoemValidSection = PoemValidSection()
    loss: SmoothingSection = SmoothingSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("seed", "data.kind", "valid.top_k", "valid.constrain", "valid.rhyme", "valid.marks"),
    )
