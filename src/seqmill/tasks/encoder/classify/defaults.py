"""The defaults of `task=classify`, for the keys that the user left open."""

from seqmill.tasks.common.transformer import TransformerTask
from seqmill.tasks.encoder.classify.evaluation import METRICS
from seqmill.tasks.encoder.classify.examples import LabelledExamples
from seqmill.tasks.encoder.classify.recipe import ClassifyRecipe
from seqmill.tasks.encoder.head_recipe import FineTuning
from seqmill.utils.errors import InputError

DEFAULT_MAX_LENGTH = 512
_FINE_TUNING = FineTuning(lr_at_width_768=3.5e-5, large_batch_from=2000, fewest_epochs=2)


def with_defaults(
    recipe: ClassifyRecipe, origin: TransformerTask | None, train: LabelledExamples
) -> ClassifyRecipe:
    """Fill in this task's defaults for these examples, and check `valid.metric`."""
    label_type = train.labelling.type
    metrics = list(METRICS[label_type])
    if recipe.valid.metric not in (None, *metrics):
        raise InputError(
            f"valid.metric={recipe.valid.metric}: with data.label_type={label_type} it should be "
            f"one of {', '.join(metrics)}"
        )
    defaults = {"data.label_type": label_type, "valid.metric": metrics[0]}
    return recipe.filled(defaults | _FINE_TUNING.defaults(recipe, origin, train, train.has_pairs))
