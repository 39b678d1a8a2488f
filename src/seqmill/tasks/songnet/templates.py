"""What is to be written: a template with free places, or the form of an existing poem."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import regex

from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.tasks.songnet.forms import Flags, Form
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS, VERSE_END, is_punctuation

FREE_PLACES = frozenset("_＿")  # Each of these characters stands for one word to write.
Verses = list[list[str]]  # The tokens of each verse, as text.


@dataclass(frozen=True)
class Template:
    """A `Form`, with the text that it was read from. Its length counts the special tokens."""

    title: str
    verses: Verses  # The user's own spelling, even of tokens that the vocabulary lacks.
    form: Form
    is_poem: bool  # Whether it is a whole poem whose form is followed, and has no free places.
    spaces: list[list[bool]]  # For each token of each verse, whether a space went before it.

    @classmethod
    def read(cls, title: str, verses: list[str], vocabulary: WordTokenizer) -> Self:
        """Read a user's template, or raise a `ValueError` that says what is wrong with it.

        If it has free places, all its other text is fixed. If not, it is a poem whose form and
        punctuation are to be followed.
        """
        if FREE_PLACES.isdisjoint("".join(verses)):
            return cls.from_poem(title, verses, vocabulary, reveal_punctuation=True)
        pieces, spaces = _tokenize(_separate_free_places(verses, vocabulary), vocabulary)
        is_fixed = np.array([piece not in FREE_PLACES for piece in _flatten(pieces)])
        punctuation = _find_punctuation(pieces) & is_fixed
        form = _build_form(title, pieces, vocabulary, punctuation, revealed=is_fixed)
        return cls(title, pieces, form, False, spaces)

    @classmethod
    def from_poem(
        cls, title: str, verses: list[str], vocabulary: WordTokenizer, reveal_punctuation: bool
    ) -> Self:
        """Return the template of a poem's form, which reveals none of its words."""
        pieces, spaces = _tokenize(verses, vocabulary)
        punctuation = _find_punctuation(pieces)
        revealed = punctuation & reveal_punctuation
        form = _build_form(title, pieces, vocabulary, punctuation, revealed)
        return cls(title, pieces, form, True, spaces)

    def with_same_spacing(self, verses: Verses) -> list[str]:
        """Join the tokens of verses that have this form, with the template's own spaces."""
        return [
            "".join(
                f" {piece}" if has_space else piece
                for piece, has_space in zip(verse, spaces, strict=True)
            )
            for verse, spaces in zip(verses, self.spaces, strict=True)
        ]

    @property
    def pieces(self) -> list[str]:
        """The text of each of the form's tokens but the EOS token."""
        return _flatten(self.verses)

    def __len__(self) -> int:
        return len(self.form.tokens)

    def __str__(self) -> str:
        """Return the text that keys this template's samples, and so must not change."""
        return str([self.title, self.verses])


def _separate_free_places(verses: list[str], vocabulary: WordTokenizer) -> list[str]:
    """Space the verses so that each free place is one token, or raise if one touches a word."""
    if vocabulary.unit == "characters":
        if vocabulary.id_of(" ") is not None:
            return verses
        return [regex.sub(" ?([_＿]) ?", r"\1", verse) for verse in verses]
    in_word = r"[\p{L}\p{M}\p{N}]" if vocabulary.unit == "words" else r"[^\s_＿]"
    if joined := regex.search(rf"{in_word}+[_＿]|[_＿]{in_word}+", "\n".join(verses)):
        raise ValueError(f"{joined[0]} joins text to a free place; put a space between")
    return [regex.sub("(?<=[_＿])(?=[_＿])", " ", verse) for verse in verses]


def _tokenize(verses: list[str], vocabulary: WordTokenizer) -> tuple[Verses, list[list[bool]]]:
    """Return each verse's tokens, and whether a space goes before each of those.

    A space is a token itself only in a vocabulary of characters that has one.
    """
    has_space_token = vocabulary.id_of(" ") is not None
    pieces = [
        [piece for piece in vocabulary.split(verse) if has_space_token or piece != " "]
        for verse in verses
    ]
    return pieces, list(map(_find_spaces, verses, pieces))


def _find_spaces(verse: str, pieces: list[str]) -> list[bool]:
    """Return, for each of a verse's tokens, whether a space goes before it."""
    spaces = []
    remainder = verse
    for piece in pieces:
        spaces.append(not remainder.startswith(piece))
        remainder = remainder.partition(piece)[2]
    return spaces


def _flatten(verses: Verses) -> list[str]:
    """Return the tokens of all the verses, with the text of `VERSE_END` after each verse."""
    return [piece for verse in verses for piece in (*verse, SPECIAL_TOKENS[VERSE_END])]


def _find_punctuation(verses: Verses) -> Flags:
    """Return, for each token of the flattened verses, whether it has no letter or digit."""
    return np.array([is_punctuation(piece) for piece in _flatten(verses)])


def _build_form(
    title: str, verses: Verses, vocabulary: WordTokenizer, punctuation: Flags, revealed: Flags
) -> Form:
    """Look a poem's tokens up. Both sets of flags are for the flattened verses."""
    title_ids = np.array(vocabulary.encode([title])[0], np.int64)
    ids = [token for verse in verses for token in (*vocabulary.ids(verse), VERSE_END)]
    return Form.of(title_ids, np.array(ids), punctuation, revealed)
