"""The arguments of every command that takes a recipe."""

from typing import Annotated

import typer

RecipeArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE.yaml] [KEY=VALUE ...]",
        help="A recipe file, and keys that override it. Later settings win.",
    ),
]


def recipe_and_overrides(arguments: list[str] | None) -> tuple[str | None, dict[str, str | None]]:
    """Split a command's arguments into the name of a recipe file, if any, and the settings."""
    from seqmill.recipe.sources import from_arguments, is_setting

    arguments = arguments or []
    if arguments and not is_setting(arguments[0]):
        return arguments[0], from_arguments(arguments[1:])
    return None, from_arguments(arguments)
