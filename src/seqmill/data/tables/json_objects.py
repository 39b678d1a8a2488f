"""Tables in JSON: an object on each line, or an array of objects."""

import json
import re
from collections.abc import Iterator

from seqmill.data.tables.columns import RawRows, ReadOptions
from seqmill.utils.errors import InputError
from seqmill.utils.limits import NESTING, RECORD_CHARACTERS, too_long
from seqmill.utils.text import Source, read_text

_BETWEEN_OBJECTS = re.compile(r"[\s\ufeff,]*")  # Concatenated files keep their byte-order marks.


class _SpeltFloat(float):
    """A number that is, as text, just as the file spells it."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def read(path: Source, reading: ReadOptions, keeps_numbers: bool) -> RawRows:
    """Yield each object of a file as it arrives. Numbers become text, unless they are kept."""
    decode = json.JSONDecoder(
        parse_int=int if keeps_numbers else str,
        parse_float=_SpeltFloat if keeps_numbers else str,
        parse_constant={"NaN": None}.get,  # This is pandas' null.
        strict=False,
    ).raw_decode
    pieces = read_text(path, reading.encoding, reading.keys.encoding)
    text, start, line = "", 0, 1
    brackets = ""  # These are the brackets of the outer array that have been read, if there is one.
    has_objects = False
    while True:
        end = _BETWEEN_OBJECTS.match(text, start).end()  # type: ignore[union-attr]
        line += text.count("\n", start, end)
        start = end
        if brackets + text[start : start + 1] == ("[]" if brackets else "[") and (
            brackets == "[" or not (brackets or has_objects)
        ):
            brackets += text[start]
            start += 1
            continue
        try:
            record, end = decode(text, start)
            # Counting brackets is cheap, and rules out nearly every object.
            if end - start > NESTING and _is_too_deep(record, text[start:end]):
                raise RecursionError
        except RecursionError:
            raise InputError(
                f"{path}:{line}: is nested too deeply; the limit is {NESTING} levels"
            ) from None
        except ValueError as error:
            text, start = text[start:], 0
            if len(text) <= RECORD_CHARACTERS and (more := _read_on(pieces, len(text))):
                text += more
                continue
            if not text and brackets != "[":
                return
            problem = f"not valid JSON ({getattr(error, 'msg', 'a number is too long')})"
            if len(text) > RECORD_CHARACTERS:
                problem += f", or {too_long('the object')}"
            raise InputError(
                f"{path}:{line}: {problem if text else 'the array has no ]'}"
            ) from None
        if end - start > RECORD_CHARACTERS:
            raise InputError(f"{path}:{line}: {too_long('the object')}")
        if not isinstance(record, dict) or brackets == "[]":
            raise InputError(
                f"{path}:{line}: each line must be one JSON object, or the file one array of them"
            )
        has_objects = True
        yield line, tuple(record), tuple(record.values())
        line += text.count("\n", start, end)
        start = end


def _read_on(pieces: Iterator[str], length: int) -> str:
    """Return `length` more characters, so that retries take linear time, or else a whole line."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        length -= len(piece)
        if length < 0 or piece.endswith("}\n"):
            break
    return "".join(taken)


def _is_too_deep(value: object, text: str) -> bool:
    """Return whether the value that was parsed from `text` has over `NESTING` levels."""
    if text.count("[") + text.count("{") <= NESTING:
        return False
    level = [value]
    for _ in range(NESTING):
        containers = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for items in containers for x in items if isinstance(x, dict | list)]  # type: ignore[attr-defined]
    return bool(level)
