"""Reading `--vary KEY=A,B,C`."""

import re
from collections.abc import Iterable
from itertools import pairwise

from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted, shown

# A value is quoted as a whole, or else runs to the next comma that is outside brackets.
_VALUE = re.compile(
    r"""(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'"""
    r"""|(?P<plain>(?:[^,\[\]]|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*))(?P<end>,|\Z)"""
)


def parse_vary(options: Iterable[str]) -> dict[str, list[str | None]]:
    """Return the values of each key in some `KEY=A,B,C`, where `null` means the default."""
    vary: dict[str, list[str | None]] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals or not key:
            raise InputError(f"--vary takes KEY=A,B,C, not {quoted(option)}")
        if key in vary:
            raise InputError(f"--vary {shown(key)} is given twice; list all its values in one")
        vary[key] = _split(text, f"--vary {shown(option)}")
    return vary


def _split(text: str, subject: str) -> list[str | None]:
    """Return the values between a text's commas, or raise an error that names `subject`."""
    values: list[str | None] = []
    position = 0
    while match := _VALUE.match(text, position):
        value = match["double"] or match["single"] or match["plain"]
        if not value:
            raise InputError(f"{subject}: a value is empty; write null for the key's default")
        values.append(None if match["plain"] == "null" else value)
        if not match["end"]:
            break
        position = match.end()
    else:
        raise InputError(f"{subject}: a bracket is not closed; put a value that has one in quotes")
    for first, second in pairwise(text.split(",")):
        if re.fullmatch(r"[1-9]\d{0,2},0\d\d", f"{first},{second}") and first in values:
            raise InputError(
                f"{subject}: {first},{second} could be one number or two; write it as "
                f"{first}{second}, or the second without its zeros"
            )
    return values
