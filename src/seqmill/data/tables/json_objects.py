"""Tables in JSON: an object on each line, or an array of objects."""

import json
import re
from collections.abc import Iterator

from seqmill.data.tables.columns import RawRows
from seqmill.utils.errors import InputError
from seqmill.utils.limits import NESTING, RECORD_CHARACTERS, count_values, too_long

_GAP = re.compile(r"[\s\ufeff,]*")  # Concatenated files keep their byte-order marks.
# Numbers are text like any other cell, spelt as the file spells them. NaN is pandas' null.
_AS_TEXT = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant={"NaN": None}.get, strict=False
)
_AS_TYPED = json.JSONDecoder(parse_constant={"NaN": None}.get, strict=False)


def read(name: str, pieces: Iterator[str], is_whole: bool) -> RawRows:
    """Yield each object of a text as it arrives, with its typed values too if it is to be whole."""
    text, start, line = "", 0, 1
    bracket = "["  # This is the bracket of an outer array that may come next, if one may.
    while True:
        begin = _GAP.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, begin)
        if bracket and text.startswith(bracket, begin):
            bracket, start = "]" if bracket == "[" else "", begin + 1
            continue
        try:
            record, start = _AS_TEXT.raw_decode(text, begin)
            # Counting brackets is cheap, and rules out nearly every object.
            brackets = text.count("[", begin, start) + text.count("{", begin, start)
            if brackets > NESTING and count_values(record, len(text)) > len(text):
                raise RecursionError
            if not isinstance(record, dict):
                raise InputError(f"{name}:{line}: each line must be one JSON object")
            typed = _AS_TYPED.raw_decode(text, begin)[0].values() if is_whole else ()
        except RecursionError:
            raise InputError(
                f"{name}:{line}: is nested over the limit of {NESTING} levels"
            ) from None
        except ValueError as error:
            reason = getattr(error, "msg", "a number is too long")
            # Only a string can be cut off by the end of a piece and yet have a line break after it.
            is_final = "\n" in text[getattr(error, "pos", 0) :] and "Unterminated" not in reason
            text, start, length = text[begin:], 0, len(text) - begin
            if length > RECORD_CHARACTERS:
                raise InputError(f"{name}:{line}: not valid JSON, or {too_long('it')}") from None
            for piece in () if is_final else pieces:  # Doubling keeps the retries linear.
                text += piece
                if len(text) > min(2 * length, RECORD_CHARACTERS) or piece.endswith("}\n"):
                    break
            if len(text) > length:
                continue
            if text or bracket == "]":
                reason = reason if text else "the array has no ]"
                raise InputError(f"{name}:{line}: not valid JSON ({reason})") from None
            return
        bracket = bracket.replace("[", "")
        yield line, tuple(record), (*record.values(), *typed)
        line += text.count("\n", begin, start)
