"""What no ordinary file comes near, so that a damaged or hostile one is refused quickly."""

RECORD_CHARACTERS = 2**24  # In a line, a row or a cell, once decompressed. A long novel has 2**22.
NESTING = 100  # Of JSON's and YAML's lists and objects.
RECIPE_VALUES = 100_000  # With every YAML alias written out.


def too_long(what: str) -> str:
    return f"{what} is over the limit of {RECORD_CHARACTERS:,} characters"
