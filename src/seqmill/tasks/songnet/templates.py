"""What is to be written: a template with free places, or the form of a poem."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import regex

from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.tasks.songnet.forms import Form
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS, VERSE_END, is_mark

FREE = frozenset("_＿")
Verses = list[list[str]]


@dataclass(frozen=True)
class Template:
    title: str
    verses: Verses  # As they were written.
    form: Form
    is_poem: bool  # Whether it has words where it is free.
    gaps: list[list[bool]]  # For each of the verses' pieces, whether a space goes before it.

    @classmethod
    def read(cls, title: str, verses: list[str], vocabulary: WordTokenizer) -> Self:
        """With a free place, all else is fixed. Without one, it is a poem whose form to follow.

        Raises a ValueError that says what is wrong.
        """
        if FREE.isdisjoint("".join(verses)):
            return cls.following(title, verses, vocabulary, marks=True)
        if vocabulary.unit != "characters":
            joined = r"[\p{L}\p{N}]" if vocabulary.unit == "words" else r"[^\s_＿]"
            if found := regex.search(rf"{joined}+[_＿]|[_＿]{joined}+", "\n".join(verses)):
                raise ValueError(f"{found[0]} joins text to a free place; put a space between")
            verses = [regex.sub("(?<=[_＿])(?=[_＿])", " ", verse) for verse in verses]
        elif vocabulary.id_of(" ") is None:
            verses = [regex.sub(" ?([_＿]) ?", r"\1", verse) for verse in verses]
        pieces, gaps = _cut(verses, vocabulary)
        given = np.array([piece not in FREE for piece in _flat(pieces)])
        return cls(title, pieces, _form(title, pieces, vocabulary, given, ~given), False, gaps)

    @classmethod
    def following(
        cls, title: str, verses: list[str], vocabulary: WordTokenizer, marks: bool
    ) -> Self:
        """A poem's form, in which with `marks` its punctuation is fixed."""
        pieces, gaps = _cut(verses, vocabulary)
        found = np.array([*map(is_mark, _flat(pieces))])
        form = _form(title, pieces, vocabulary, found & marks, ~found)
        return cls(title, pieces, form, True, gaps)

    def spaced(self, verses: Verses) -> list[str]:
        """Verses of its form, with its own spacing."""
        return [
            "".join(" " * gap + piece for piece, gap in zip(verse, gaps, strict=True))
            for verse, gaps in zip(verses, self.gaps, strict=True)
        ]

    @property
    def pieces(self) -> list[str]:
        """One for each of the form's tokens, less the poem's end."""
        return _flat(self.verses)

    def __len__(self) -> int:
        return len(self.form.tokens)

    def __str__(self) -> str:
        return str([self.title, self.verses])


def _cut(verses: list[str], vocabulary: WordTokenizer) -> tuple[Verses, list[list[bool]]]:
    """Their pieces and gaps. A space is a piece only among characters that include one."""
    spaces = vocabulary.id_of(" ") is not None
    pieces = [[x for x in vocabulary.split(verse) if spaces or x != " "] for verse in verses]
    gaps: list[list[bool]] = [[] for _ in verses]
    for verse, own, found in zip(verses, pieces, gaps, strict=True):
        for piece in own:
            found.append(not verse.startswith(piece))
            verse = verse.partition(piece)[2]
    return pieces, gaps


def _flat(verses: Verses) -> list[str]:
    return [piece for verse in verses for piece in (*verse, SPECIAL_TOKENS[VERSE_END])]


def _form(
    title: str, verses: Verses, vocabulary: WordTokenizer, given: np.ndarray, words: np.ndarray
) -> Form:
    ids = [token for verse in verses for token in (*vocabulary.ids(verse), VERSE_END)]
    marks = np.array([*map(is_mark, _flat(verses))]) & ~words
    return Form.of(np.array(vocabulary.encode([title])[0], np.int64), np.array(ids), marks, given)
