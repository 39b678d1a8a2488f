"""The recipe keys of `task=maskgan`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from seqmill.recipe.schema import OptimSection, Recipe, ValidSection
from seqmill.recipe.section import Name, Section, setting
from seqmill.tasks.common.documents import TextDataSection, synthetic_text
from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.utils.numbers import (
    Candidates,
    CountOrZero,
    Factor,
    Magnitude,
    Rows,
)

BlankKind = Literal["random", "span", "end"]
Share = Annotated[float, Field(gt=0, le=1)]
# A new discriminator needs an epoch or two, of the three that a run has by default.
_GENERATOR_DELAY_SHARE = 2 / 3


class InfillerSection(TransformerSection):
    """The `model.*` keys, which give all three networks one shape."""

    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 384, 0),
        "small": Preset(3, 256, 4, 1024, 5e6),
        "medium": Preset(6, 512, 8, 2048, 5e7),
        "base": Preset(12, 768, 12, 3072, 5e8),
        "big": Preset(12, 1024, 16, 4096, 5e9),
    }
    components: ClassVar[Mapping[str, Any]] = {"positions": "rotary"}


class BlankSettings(BaseModel):
    """The resolved `mask.*` keys, which a model's folder stores."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: BlankKind = "random"
    rate: Share = 0.5
    tokens: Rows | None = None


class BlankSection(Section):
    """The `mask.*` keys, which choose the tokens to blank out."""

    kind: BlankKind | None = setting(
        None,
        "Which tokens are blanks: any, some in a row, or the last; never the first. "
        "Default: `random`, or that of `model.init`.",
    )
    rate: Share | None = setting(
        None,
        "The share of each sequence's tokens that are blanks. "
        "Default: 0.5, or that of `model.init`.",
    )
    tokens: Rows | None = setting(
        None, "Number of blanks in each sequence, instead of `mask.rate`."
    )

    def resolved(self, defaults: BlankSettings) -> BlankSettings:
        """Return these keys, with `defaults` for those that are unset."""
        if self.rate is not None:
            # An inherited number of blanks would overrule the share that was asked for.
            defaults = defaults.model_copy(update={"tokens": None})
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class GanSection(Section):
    """The `loss.*` keys of adversarial training."""

    adversarial: bool | None = setting(
        None,
        "Train all three networks adversarially, and not the generator alone by likelihood. "
        "Default: true with `model.init`.",
    )
    rollouts: Candidates = setting(2, "Number of fills that each phase samples for a sequence.")
    discount: Annotated[float, Field(ge=0, le=1)] = setting(
        0.89, "A later reward is multiplied by this discount for each token of distance."
    )
    advantage_clip: Magnitude = setting(5.0, "Clip each advantage to this absolute value.")


class GanOptimSection(OptimSection):
    """The `optim.*` keys, among which `lr` is the generator's learning rate."""

    discriminator_lr: Factor | None = setting(
        None, "The discriminator's peak learning rate. Default: 0.001."
    )
    critic_lr: Factor | None = setting(None, "The critic's peak learning rate. Default: 0.001.")
    generator_delay: CountOrZero | None = setting(
        None,
        "The number of updates, at the start, that train only the discriminator and the critic. "
        "Default: two thirds of the run if the discriminator is new, and otherwise 0.",
    )

    def defaults_for_length(self, steps: int) -> dict[str, Any]:
        """Return how long the generator waits for a new discriminator."""
        return {"optim.generator_delay": int(_GENERATOR_DELAY_SHARE * steps)}


class GanValidSection(ValidSection):
    """The `valid.*` keys of MaskGAN."""

    metric: Name = setting(
        "loss",
        "The metric that chooses the best model: `loss` or `perplexity`. "
        "Adversarial training keeps its last model instead.",
    )


class MaskGanRecipe(TransformerRecipe):
    """The recipe of `task=maskgan`."""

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

    def unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, such as a GAN's in training by likelihood."""
        reasons = super().unused_keys()
        if self.loss.adversarial:
            reasons["valid.metric"] = "in adversarial training, which keeps its last model"
        elif self.loss.adversarial is False:
            keys = ("loss.rollouts", "loss.discount", "loss.advantage_clip")
            reasons |= dict.fromkeys(keys, "without loss.adversarial")
        if self.mask.tokens and self.mask.rate not in (None, BlankSettings().rate):
            reasons["mask.rate"] = "beside mask.tokens"
        return reasons

    @classmethod
    def synthetic_data(
        cls, lengths: Sequence[int], write_lines: Callable[[int], str]
    ) -> dict[str, Any]:
        """Return settings that train on random lines of the one given length."""
        return synthetic_text(lengths, write_lines)
