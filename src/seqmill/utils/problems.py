"""Putting what pydantic finds wrong with a value into a user's words."""

import re
from typing import Any, NamedTuple

from pydantic import ValidationError

from seqmill.utils.escaping import shown

# Where several models could fit, those that do not fit at all report these.
_SIGNS_OF_ANOTHER_MODEL = ("missing", "extra_forbidden")
_TYPE_NAME = re.compile(r"^[A-Z]|\[")


class Problem(NamedTuple):
    """One fault in a validated value."""

    key: str  # This is dotted, counts items from 0, and is empty for a fault of the whole.
    value: Any
    reason: str  # This follows the key, as in "should be a valid integer".

    def __str__(self) -> str:
        if not self.key or isinstance(self.value, dict):
            return f"{shown(self.key)}: {self.reason}" if self.key else self.reason
        return f"{shown(self.key)}={shown(self.value)}: {self.reason}"


def first_problem(error: ValidationError) -> Problem:
    """Return the most telling of the problems that pydantic found."""
    details = min(error.errors(), key=lambda item: item["type"] in _SIGNS_OF_ANOTHER_MODEL)
    # The location also names the member of each union that was tried.
    key = ".".join(str(part) for part in details["loc"] if not _TYPE_NAME.search(str(part)))
    context = details.get("ctx", {})
    if details["type"] == "less_than_equal":
        reason = f"should be within the limit of {int(context['le']):,}"
    elif details["type"] == "int_parsing_size":
        reason = "should be far smaller, within this number's limit"
    elif details["type"] == "too_long":
        reason = f"should be within the limit of {context['max_length']:,} items"
    elif details["type"] == "string_too_long":
        reason = f"should be within the limit of {context['max_length']:,} characters"
    else:
        reason = details["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return Problem(key, details["input"], reason)
