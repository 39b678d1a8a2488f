"""Finding how a stored model's run read its tables."""

from pathlib import Path

from pydantic import ValidationError

from seqmill.core.model_folder import CONFIG
from seqmill.core.run_folder import recipe_of_model
from seqmill.core.table_layouts import StoredLayouts, TableLayout, table_layouts
from seqmill.recipe.parse import explain
from seqmill.recipe.schema import Recipe
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json
from seqmill.utils.messages import log


def read_table_layouts(folder: Path, schema: type[Recipe]) -> list[TableLayout]:
    """Return the layouts of the tables of a model's run, or else the task's default one.

    A model from before they were stored has them in the recipe of its checkpoint or its run.
    """
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if "model_type" in config or "task" not in config:
        return table_layouts(schema, {})
    if "tables" in config:
        try:
            return StoredLayouts(tables=config["tables"]).tables
        except ValidationError as error:
            raise InputError(f"{folder / CONFIG}: {explain(error)}") from error
    try:
        return table_layouts(schema, recipe_of_model(folder))
    except InputError as error:
        log.warning(f"the columns of this model's run are not known, since {error}")
        return table_layouts(schema, {})
