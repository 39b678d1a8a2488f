"""How a poem or a template is written as one line."""

import re
from typing import NamedTuple

_AUTHOR_END = "<s1>"
_TITLE_END = "<s2>"
_BETWEEN_VERSES = "</s>"
_AFTER_VERSE = "<eos>"
_MARKUP = re.compile(r"</?s[12]?>|</s$|<eos>", re.IGNORECASE)
# An example of each notation, by its name, for messages.
NOTATIONS = {
    "songnet": "author<s1>tune<s2>verse</s>verse",
    "between": "verse</s>verse",
    "after": "verse <eos> verse <eos>",
    "plain": "a plain verse",
}


class Poem(NamedTuple):
    """A poem or a template as text, without its markup."""

    title: str
    verses: list[str]
    notation: str  # A key of `NOTATIONS`.

    def in_same_notation(self, verses: list[str]) -> str:
        """Join other verses as this poem's were joined, without an author or a title."""
        if self.notation == "after":
            return " ".join(f"{verse} {_AFTER_VERSE}" for verse in verses)
        return ("\n" if self.notation == "plain" else _BETWEEN_VERSES).join(verses)


def parse_poem(line: str) -> Poem:
    """Read a poem in any notation, or raise a `ValueError` that says what is wrong with it.

    In the plain notation, line breaks separate the verses, and blank lines count for nothing.
    """
    title = ""
    body = re.sub(r"\n\s*\n", "\n", line.strip())
    if _AUTHOR_END in body or _TITLE_END in body:
        notation = "songnet"
        title, body = _split_off_title(body)
    elif _BETWEEN_VERSES in body:
        notation = "between"
    elif _AFTER_VERSE in body:
        notation = "after"
    else:
        notation = "plain"
    separator = {"plain": "\n", "after": _AFTER_VERSE}.get(notation, _BETWEEN_VERSES)
    verses = [" ".join(verse.split()) for verse in body.removesuffix(separator).split(separator)]
    for number, verse in enumerate(verses, 1):
        if not verse:
            raise ValueError(f"verse {number} is empty")
        if stray := _MARKUP.search(verse):
            raise ValueError(f"{stray[0]} is out of place, in verse {number}")
    return Poem(title, verses, notation)


def _split_off_title(line: str) -> tuple[str, str]:
    """Return the title and the body of a line in SongNet's notation, and drop its author."""
    match = re.fullmatch(f"(?:(.*?){_AUTHOR_END})?(.*?){_TITLE_END}(.*)", line, re.DOTALL)
    if not match:
        raise ValueError(f"{_TITLE_END} is missing after the tune; write {NOTATIONS['songnet']}")
    author, title, body = match.groups("")
    if stray := _MARKUP.search(f"{author} {title} "):
        raise ValueError(f"{stray[0]} is out of place; write {NOTATIONS['songnet']}")
    return title.strip(), body.strip()
