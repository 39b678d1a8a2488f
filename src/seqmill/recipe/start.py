"""The `model.*` keys of the tasks whose first weights can come from the training corpus."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from seqmill.recipe.schema import ModelSection, Recipe
from seqmill.recipe.section import setting
from seqmill.utils import limits
from seqmill.utils.numbers import Whole

_MOST_TOKENS = 10**7  # The start is not known to help a corpus of more target tokens than this.


class StartSection(ModelSection):
    """The keys that say where a new model begins. The task chooses the default of `start`."""

    # Training's work is its tokens times the model's weights. Two cores take about forty times as
    # long for this much as the start takes for one token. That leaves room for a run of half its
    # nominal length.
    work_for_each_start_token: ClassVar[int] = 2**18

    start: Literal["corpus", "random"] | None = setting(
        None,
        "Where a new Transformer's embeddings begin: from the training corpus's co-occurrences and "
        "any word alignment, or at random. Default: `corpus` with Muon, on up to ten million "
        "target tokens, except for summarisation.",
    )
    start_tokens: Annotated[Whole, Field(gt=0, le=limits.START_TOKENS)] | None = setting(
        None,
        "The size in tokens of the sample that `model.start=corpus` counts. Default: from the "
        "run's length and the model's size.",
    )


def starts_from_corpus(recipe: Recipe) -> bool:
    """Return whether a recipe, with its task's defaults filled in, has `model.start=corpus`."""
    return isinstance(recipe.model, StartSection) and recipe.model.start == "corpus"


def suits_start(recipe: Recipe, tokens: int) -> bool:
    """Return whether the start helps this recipe's optimiser, on so many target tokens."""
    return tokens <= _MOST_TOKENS and recipe.optim.name in (None, "muon")


def with_default_start(recipe: Recipe, from_corpus: bool) -> Recipe:
    """Fill in the `model.start` of a new Transformer."""
    return recipe.filled({"model.start": "corpus" if from_corpus else "random"})
