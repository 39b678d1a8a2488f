"""Limits that no ordinary file comes near, so that a damaged or hostile one is refused quickly."""

# A line, a row or a cell may have this many characters once decompressed. A long novel has 2**22.
RECORD_CHARACTERS = 2**24
NESTING = 100  # Lists and objects in JSON and YAML may be nested this deep.
RECIPE_VALUES = 100_000  # A recipe may have this many values, with every YAML alias written out.


def too_long(what: str) -> str:
    """Return the message that `what`, such as "the line", is over `RECORD_CHARACTERS`."""
    return f"{what} is over the limit of {RECORD_CHARACTERS:,} characters"
