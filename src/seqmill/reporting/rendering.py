"""The templates of the page, the table and the charts, which escape every text."""

from functools import cache

import jinja2
from rich.text import Text

from seqmill.reporting import charts, curves
from seqmill.utils.templates import escaping_environment


@cache
def templates() -> jinja2.Environment:
    """Return the Jinja environment of the report's templates, with their filters and globals."""
    environment = escaping_environment("seqmill.reporting")
    environment.filters |= {
        "number": charts.format_number,
        "label": curves.label_metric,
        "colour": charts.pick_colour,
        "dashes": charts.pick_dashes,
        "width": lambda text: Text(text).cell_len,
    }
    environment.globals |= {"frame": charts, "zip": zip}
    return environment
