"""The HTML of a comparison. It has no script and fetches nothing, and every text is escaped."""

from functools import cache
from typing import Any

import jinja2

from seqmill.metrics.significance import LABELS, LOWER_IS_BETTER
from seqmill.reporting.charts import pick_colour
from seqmill.utils.escaping import printable
from seqmill.utils.templates import escaping_environment


def render(template: str, **values: Any) -> str:
    """Return one of this folder's templates, filled with these values."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    """Return the Jinja environment, in which no text can change the direction of what follows."""
    environment = escaping_environment("seqmill.tools.compare")
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    environment.filters["colour"] = pick_colour
    environment.globals |= {"labels": LABELS, "lower_is_better": LOWER_IS_BETTER}
    return environment
