"""What is to be written: a template with free places, or the form of a poem."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from seqmill.data.words import Words
from seqmill.tasks.songnet.forms import Form
from seqmill.tasks.songnet.reading import MARKERS, VERSE_END, is_mark

FREE = frozenset("_＿")
Verses = list[list[str]]


@dataclass(frozen=True)
class Template:
    title: str
    verses: Verses  # As they were written.
    form: Form
    is_poem: bool  # Whether it has words where it is free.

    @classmethod
    def read(cls, title: str, verses: list[str], vocabulary: Words) -> Self:
        """With a free place, all else is fixed. Without one, it is a poem whose form to follow."""
        pieces = [vocabulary.split(verse) for verse in verses]
        if vocabulary.unit == "spaces":  # As among words, ___ is three places.
            pieces = [[y for x in own for y in (x if {*x} <= FREE else [x])] for own in pieces]
        if all(FREE.isdisjoint(own) for own in pieces):
            return cls.following(title, verses, vocabulary, marks=True)
        given = np.array([piece not in FREE for piece in _flat(pieces)])
        return cls(title, pieces, _form(title, pieces, vocabulary, given, ~given), False)

    @classmethod
    def following(cls, title: str, verses: list[str], vocabulary: Words, marks: bool) -> Self:
        """A poem's form, in which with `marks` its punctuation is fixed."""
        pieces = [vocabulary.split(verse) for verse in verses]
        found = np.array([*map(is_mark, _flat(pieces))])
        return cls(title, pieces, _form(title, pieces, vocabulary, found & marks, ~found), True)

    @property
    def pieces(self) -> list[str]:
        """One for each of the form's tokens, less the poem's end."""
        return _flat(self.verses)

    def __len__(self) -> int:
        return len(self.form.tokens)

    def __str__(self) -> str:
        return str([self.title, self.verses])


def _flat(verses: Verses) -> list[str]:
    return [piece for verse in verses for piece in (*verse, MARKERS[VERSE_END])]


def _form(
    title: str, verses: Verses, vocabulary: Words, given: np.ndarray, words: np.ndarray
) -> Form:
    ids = [token for verse in verses for token in (*vocabulary.ids(verse), VERSE_END)]
    marks = np.array([*map(is_mark, _flat(verses))]) & ~words
    return Form.of(np.array(vocabulary.encode([title])[0], np.int64), np.array(ids), marks, given)
