"""Showing users' text as text: harmless to a terminal or a Markdown page, and of bounded length."""

import re
import reprlib

# Control characters but the tab and the line feed, line separators, the characters that override
# the direction of what follows them, and halves of surrogate pairs. Joiners, marks and the
# direction marks are ordinary in many scripts, and are left alone.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_UNSAFE_IN_LINE = re.compile(f"[{_UNSAFE}\n]")
_CONTINUATION = "\n  "
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]#!|~$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_HTML_SIGNS = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LINE_CHARACTERS = 1000
_VALUE_CHARACTERS = 160


class _ShortRepr(reprlib.Repr):
    """A `repr` that shows the first few items of a collection, and never fails on a huge number."""

    def repr_int(self, x: int, level: int) -> str:
        """Return a whole number in digits, or its size if Python would refuse to write it."""
        return super().repr_int(x, level) if x.bit_length() < 4096 else "a number of 1,000+ digits"


def printable(text: str) -> str:
    """Return text of any number of lines, with what a terminal would obey written as escapes."""
    return _UNSAFE_IN_TEXT.sub(_escape, text)


def as_message(text: str) -> str:
    """Return text as one printable message, in which only an indented line may follow the first.

    So no name or value can pose as another message. A very long line loses its middle.
    """
    lines = (shortened(line, _LINE_CHARACTERS) for line in text.split(_CONTINUATION))
    return _CONTINUATION.join(_UNSAFE_IN_LINE.sub(_escape, line) for line in lines)


def shown(value: object) -> str:
    """Return any value as part of one line of a message, however large it is."""
    text = value if isinstance(value, str) else _ShortRepr().repr(value)
    return _UNSAFE_IN_LINE.sub(_escape, shortened(text, _VALUE_CHARACTERS))


def quoted(value: object) -> str:
    """Return `shown(value)`, in quotes if it is a text. `repr` would spoil a word with a joiner."""
    return "'" + shown(value).replace("\t", "\\t") + "'" if isinstance(value, str) else shown(value)


def shortened(text: str, characters: int) -> str:
    """Return a text, or if it is much longer than this many characters, its start and its end."""
    if len(text) <= characters + 40:
        return text
    half = characters // 2
    return f"{text[:half]}[... {len(text) - 2 * half:,} characters ...]{text[-half:]}"


def as_markdown(text: str) -> str:
    """Return one line of Markdown that displays as this text, with no markup, link or HTML."""
    line = _UNSAFE_IN_LINE.sub(_escape, text)
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", line).translate(_HTML_SIGNS)


def _escape(match: re.Match[str]) -> str:
    """Return the matched character as Python would write it in a string, such as `\\x1b`."""
    return match[0].encode("unicode_escape").decode()
