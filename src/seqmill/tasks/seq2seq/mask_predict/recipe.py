"""The recipe keys of `task=mask_predict`."""

from typing import ClassVar

from seqmill.recipe.section import Name, setting
from seqmill.tasks.seq2seq.recipe import PairLossSection, PairRecipe, PairValidSection
from seqmill.utils.numbers import (
    Candidates,
    FactorOrZero,
)


class MaskPredictLossSection(PairLossSection):
    """The `loss.*` keys of Mask-Predict."""

    length: FactorOrZero = setting(0.1, "Weight of the loss of predicting a target's length.")


class MaskPredictValidSection(PairValidSection):
    """The `valid.*` keys of Mask-Predict."""

    metric: Name = setting(
        "chrf",
        "The metric that chooses the best model: `chrf`, `bleu`, `rouge1`, `rouge2`, `rougeL`, "
        "`rougeLsum`, `loss` or `nll`.",
    )
    beam: Candidates = setting(1, "Number of output lengths to try in validation.")
    passes: Candidates = setting(4, "Maximum number of refinement passes in validation.")


class MaskPredictRecipe(PairRecipe):
    """The recipe of `task=mask_predict`."""

    valid: MaskPredictValidSection = MaskPredictValidSection()
    loss: MaskPredictLossSection = MaskPredictLossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (*PairRecipe.evaluation_keys, "valid.passes")
