"""The Jinja settings of every page, under which a user's text never becomes markup."""

import jinja2


def escaping_environment(package: str) -> jinja2.Environment:
    """Return a new environment for the `templates` folder of a package."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
