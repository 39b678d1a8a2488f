"""The recipe keys of `task=mask_predict`."""

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from seqmill.recipe.schema import Recipe, ValidSection
from seqmill.recipe.section import Name, setting
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.seq2seq.recipe import PairDataSection, PairModelSection, SmoothedSection


class CanvasLossSection(SmoothedSection):
    length: NonNegativeFloat = setting(0.1, "The weight of predicting the length.")


class RefiningValidSection(ValidSection):
    metric: Name = setting(
        "chrf", "Chooses the best model: `chrf`, `bleu`, a ROUGE as for `seq2seq`, `loss` or `nll`."
    )
    beam: PositiveInt = setting(1, "Lengths to try, for the metrics of text.")
    passes: PositiveInt = setting(4, "Most passes for each.")


class MaskPredictRecipe(TransformerRecipe):
    data: PairDataSection = PairDataSection()
    model: PairModelSection = PairModelSection()
    valid: RefiningValidSection = RefiningValidSection()
    loss: CanvasLossSection = CanvasLossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("valid.beam", "valid.passes", "valid.metric", "data.source_", "data.target_tag"),
    )
