"""How a poem or a template is written as one line."""

import re
from typing import NamedTuple

_AUTHOR, _TITLE, _BETWEEN, _AFTER = "<s1>", "<s2>", "</s>", "<eos>"
_MARKUP = re.compile(r"</?s[12]?>|</s$|<eos>", re.IGNORECASE)
NOTATIONS = {
    "songnet": "author<s1>tune<s2>verse</s>verse",
    "between": "verse</s>verse",
    "after": "verse <eos> verse <eos>",
    "plain": "a plain verse",
}


class Poem(NamedTuple):
    title: str
    verses: list[str]
    notation: str  # One of `NOTATIONS`.

    def written(self, verses: list[str]) -> str:
        """Other verses in its notation."""
        if self.notation == "after":
            return " ".join(f"{verse} {_AFTER}" for verse in verses)
        return ("\n" if self.notation == "plain" else _BETWEEN).join(verses)


def parse_poem(line: str) -> Poem:
    """In a plain one, line breaks part the verses. Raises a ValueError that says what is wrong."""
    title, body, notation = "", line.strip(), "plain"
    if _AUTHOR in body or _TITLE in body:
        match = re.fullmatch(f"(?:(.*?){_AUTHOR})?(.*?){_TITLE}(.*)", body, re.DOTALL)
        if not match:
            raise ValueError(f"{_TITLE} is missing after the tune; write {NOTATIONS['songnet']}")
        if stray := _MARKUP.search(f"{match[1]} {match[2]} "):
            raise ValueError(f"{stray[0]} is out of place; write {NOTATIONS['songnet']}")
        title, body, notation = match[2].strip(), match[3].strip(), "songnet"
    elif _BETWEEN in body or _AFTER in body:
        notation = "between" if _BETWEEN in body else "after"
    separator = {"plain": "\n", "after": _AFTER}.get(notation, _BETWEEN)
    verses = [" ".join(x.split()) for x in body.removesuffix(separator).split(separator)]
    for number, verse in enumerate(verses, 1):
        if not verse:
            raise ValueError(f"verse {number} is empty")
        if stray := _MARKUP.search(verse):
            raise ValueError(f"{stray[0]} is out of place, in verse {number}")
    return Poem(title, verses, notation)
