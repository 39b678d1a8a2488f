"""The recipe keys of `task=maskgan`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from seqmill.recipe.schema import OptimSection, Recipe, ValidSection
from seqmill.recipe.section import Name, Section, setting
from seqmill.tasks.common.documents import TextDataSection
from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe


class InfillerSection(TransformerSection):
    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 384, 0),
        "small": Preset(3, 256, 4, 1024, 5e6),
        "medium": Preset(6, 512, 8, 2048, 5e7),
        "base": Preset(12, 768, 12, 3072, 5e8),
        "big": Preset(12, 1024, 16, 4096, 5e9),
    }
    standard: ClassVar[Mapping[str, Any]] = {"positions": "rotary"}


class BlankSection(Section):
    kind: Literal["random", "span", "end"] = setting(
        "random", "Which tokens are blanks: any, some in a row, or the last. Never the first."
    )
    rate: Annotated[float, Field(gt=0, le=1)] = setting(0.5, "Their share of a sequence.")
    tokens: PositiveInt | None = setting(None, "Instead, their number.")


class GanSection(Section):
    adversarial: bool | None = setting(
        None, "Train all three networks, and not by likelihood. Default: true with `model.init`."
    )
    rollouts: PositiveInt = setting(2, "Fills of each sequence, in each phase.")
    discount: Annotated[float, Field(ge=0, le=1)] = setting(
        0.89, "Of later rewards, for each token."
    )
    advantage_clip: PositiveFloat = setting(5.0, "The limit on an advantage.")


class GanOptimSection(OptimSection):
    discriminator_lr: PositiveFloat | None = setting(None, "Its peak rate. Default: 0.001.")
    critic_lr: PositiveFloat | None = setting(None, "Its peak rate. Default: 0.001.")


class GanValidSection(ValidSection):
    metric: Name = setting(
        "loss",
        "Chooses the best model: `loss` or `perplexity`. Adversarial training keeps its last.",
    )


class MaskGanRecipe(TransformerRecipe):
    data: TextDataSection = TextDataSection()
    model: InfillerSection = InfillerSection()
    mask: BlankSection = BlankSection()
    loss: GanSection = GanSection()
    optim: GanOptimSection = GanOptimSection()
    valid: GanValidSection = GanValidSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        "data.max_length",
        "mask.",
    )
