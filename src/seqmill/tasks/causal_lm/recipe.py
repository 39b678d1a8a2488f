"""The recipe keys of `task=causal_lm`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from seqmill.recipe.data import ChatColumnSection
from seqmill.recipe.schema import Recipe, ValidSection
from seqmill.recipe.section import Fraction, Name, setting
from seqmill.recipe.start import StartSection
from seqmill.tasks.common.documents import DocumentDataSection, TextColumnSection, synthetic_text
from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe


class CausalModelSection(TransformerSection, StartSection):
    """The `model.*` keys of a decoder, whose default components are Llama's."""

    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 384, 0),
        "small": Preset(4, 256, 4, 704, 5e5),
        "medium": Preset(8, 512, 8, 1408, 3e7),
        "base": Preset(12, 768, 12, 2048, 3e8),
        "big": Preset(24, 1024, 16, 2816, 3e9),
    }
    components: ClassVar[Mapping[str, Any]] = {
        "norm": "rms",
        "positions": "rotary",
        "activation": "swiglu",
    }


class CausalColumnSection(ChatColumnSection, TextColumnSection):
    """The `data.columns.*` keys, which find documents or conversations in a table."""


class CausalDataSection(DocumentDataSection):
    """The `data.*` keys of a language model."""

    columns: CausalColumnSection = CausalColumnSection()
    overlong: Literal["auto", "drop", "cut"] = setting(
        "auto",
        "What becomes of a training conversation over `data.max_length`. `auto` leaves it out, "
        "unless such conversations are many, and `cut` learns its start.",
    )
    document: Literal["block", "line"] | None = setting(  # type: ignore[assignment]
        None,
        "In running text, a document is the lines between blank ones, or each line. Default: "
        "`block`, but `evaluate` gives a hub model each file as one text.",
    )


class CausalValidSection(ValidSection):
    """The `valid.*` keys of a language model."""

    metric: Name = setting(
        "loss", "The metric that chooses the best model: `loss`, `perplexity` or `bits_per_byte`."
    )
    overlap: Fraction = setting(
        0.5,
        "The share of each window of a long text that repeats the window before, as context that "
        "is not scored again. The stride is the rest.",
    )


class CausalLmRecipe(TransformerRecipe):
    """The recipe of `task=causal_lm`."""

    data: CausalDataSection = CausalDataSection()
    model: CausalModelSection = CausalModelSection()
    valid: CausalValidSection = CausalValidSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        "data.document",
        "data.max_length",
        "valid.overlap",
    )

    @classmethod
    def synthetic_data(
        cls, lengths: Sequence[int], write_lines: Callable[[int], str]
    ) -> dict[str, Any]:
        """Return settings that train on random lines of the one given length."""
        return synthetic_text(lengths, write_lines)
