"""The recipe keys of `task=bert`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from seqmill.recipe.schema import LogSection, Recipe, ValidSection
from seqmill.recipe.section import Fraction, Name, Section, setting
from seqmill.recipe.start import StartSection
from seqmill.tasks.common.documents import DocumentDataSection, synthetic_text
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.encoder.shape import EncoderModelSection
from seqmill.utils.numbers import (
    Rows,
)

_SPECIAL_TOKENS_AROUND_A_TEXT = 2


class BertDataSection(DocumentDataSection):
    """The `data.*` keys of `task=bert`, whose files are documents or GluonNLP's shards."""

    short_share: Fraction = setting(
        0.1, "Share of the training sequences that aim at a random length below the maximum."
    )
    vocabulary: Name | None = setting(
        None, "The vocabulary file that `.npz` shards were made with. Default: the model's."
    )


class BertModelSection(EncoderModelSection, StartSection):
    """The `model.*` keys of an encoder that is pre-trained."""


class MaskSection(Section):
    """The `mask.*` keys, which choose the tokens to predict."""

    rate: Annotated[float, Field(gt=0, le=1)] = setting(
        0.15, "Share of each sequence's tokens to mask and predict."
    )
    max_predictions: Rows = setting(80, "Maximum number of masked tokens in one sequence.")
    whole_word: bool = setting(False, "Mask all the pieces of a word, or none of them.")


class BertLossSection(Section):
    """The `loss.*` keys of `task=bert`."""

    next_sentence: bool | None = setting(
        None,
        "Add next-sentence prediction: whether a second text follows the first. "
        "Default: true, unless `model.init` has no head for it.",
    )


class BertValidSection(ValidSection):
    """The `valid.*` keys of `task=bert`."""

    metric: Name = setting(
        "mlm_loss",
        "The metric that chooses the best model: `loss`, `mlm_loss`, `mlm_accuracy`, `nsp_loss` "
        "or `nsp_accuracy`.",
    )


class BertLogSection(LogSection):
    """The `log.*` keys of `task=bert`."""

    accuracy: bool = setting(
        True, "Log the accuracies during training, and not only at validation.", free=True
    )


class BertRecipe(TransformerRecipe):
    """The recipe of `task=bert`."""

    data: BertDataSection = BertDataSection()
    model: BertModelSection = BertModelSection()
    valid: BertValidSection = BertValidSection()
    log: BertLogSection = BertLogSection()
    mask: MaskSection = MaskSection()
    loss: BertLossSection = BertLossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("data.document", "data.max_length", "data.vocabulary", "mask."),
    )

    @classmethod
    def synthetic_data(
        cls, lengths: Sequence[int], write_lines: Callable[[int], str]
    ) -> dict[str, Any]:
        """Return settings that train on random lines of one length, with none shortened."""
        settings = synthetic_text(lengths, write_lines, _SPECIAL_TOKENS_AROUND_A_TEXT)
        return settings | {"data.short_share": 0}
