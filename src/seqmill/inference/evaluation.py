"""A run's validation sets: those of `data.valid`, or the slices that its corpora hold out."""

from contextlib import suppress
from pathlib import Path

from seqmill.core.task import Examples, Task
from seqmill.data.splits import NothingHeldOutError
from seqmill.recipe.schema import Recipe
from seqmill.utils.messages import concerning

Sets = dict[str, Examples]  # By name. An only one may be called "".
NO_SLICE = "there is no data.valid, and too little text or too few documents to hold any out"


def validation_sets(task: Task, recipe: Recipe, cache: Path | None = None) -> Sets:
    sets = {}
    for name, data in recipe.data.validation_sets().items():
        data = data.model_copy(update={"cache": cache and str(cache)})
        with suppress(NothingHeldOutError), concerning("validation set", name):
            sets[name] = task.validation(recipe.model_copy(update={"data": data}))
    return sets
