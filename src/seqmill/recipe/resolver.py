"""Filling in a recipe's open keys, one source of defaults after another."""

from collections.abc import Mapping
from typing import Any, Literal

from seqmill.recipe.schema import Recipe

# These names are stored in checkpoints.
DefaultSource = Literal["checkpoint", "stages", "task", "engine"]

# The comment that follows a value from each source in a run's `recipe.yaml`.
SOURCE_COMMENTS: Mapping[DefaultSource, str] = {
    "checkpoint": "kept from the checkpoint",
    "stages": "follows from the stages",
    "task": "chosen by the task",
    "engine": "chosen by the engine",
}


class Resolver:
    """A recipe that is being filled in, with the source of each value that it has gained.

    The first source to give a key a value wins, so the order of the calls is the precedence.
    """

    def __init__(self, users_recipe: Recipe) -> None:
        self.recipe = users_recipe
        self.chosen_by: dict[str, DefaultSource] = {}

    def fill(self, source: DefaultSource, defaults: Mapping[str, Any]) -> None:
        """Give the keys that are still open their values in `defaults`, which has dotted keys."""
        self.adopt(source, self.recipe.filled(defaults))

    def adopt(self, source: DefaultSource, filled_recipe: Recipe) -> None:
        """Go on with a copy of the recipe that a source has filled in by itself."""
        before = self.recipe.flat()
        for key, value in filled_recipe.flat().items():
            if value != before.get(key):
                self.chosen_by[key] = source
        self.recipe = filled_recipe
