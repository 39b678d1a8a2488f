"""The recipe keys of `task=seq2seq`."""

from typing import Literal

from pydantic import PositiveInt

from seqmill.recipe.schema import DataSection, Name, Rate, Recipe, Section, ValidSection, setting
from seqmill.tasks.shape import TransformerSection


class ColumnsSection(Section):
    source: Name = setting(
        "source", "A TSV header, a TSV column number from 1, or a JSON field (`a.b`).", free=True
    )
    target: Name = setting("target", "The same for the target.", free=True)


class PairDataSection(DataSection):
    columns: ColumnsSection = ColumnsSection()


class LossSection(Section):
    smoothing: Rate = setting(0.1, "Label smoothing.")
    per: Literal["token", "sentence"] = setting(
        "token", "What an update's summed loss is divided by. Logs are always per token."
    )


class DecodingValidSection(ValidSection):
    metric: Name = setting(
        "chrf", "Chooses the best model: `chrf`, `bleu`, `loss`, `nll` or `perplexity`."
    )
    beam: PositiveInt = setting(1, "Beam for BLEU and chrF; 1 is greedy search.")


class Seq2SeqRecipe(Recipe):
    data: PairDataSection = PairDataSection()
    model: TransformerSection = TransformerSection()
    valid: DecodingValidSection = DecodingValidSection()
    loss: LossSection = LossSection()
