"""The words of a text with all that lies between them, and the words in which two texts differ."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import groupby, pairwise

import regex

from seqmill.utils.scripts import UNSPACED, word_boundaries

Marked = list[tuple[str, bool]]  # These are a text's pieces, each with whether it differs.

# A joiner or an apostrophe belongs to its word. Marking a part of a word would change the shapes of
# its letters in many scripts.
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d\u00ad]--[{UNSPACED}]]+"
_SPACED = rf"{_LETTERS}(?:['’]{_LETTERS})*|\s+"
_BY_CHARACTER = regex.compile(rf"(?V1){_SPACED}|\X")
_BY_RUN = regex.compile(rf"(?V1){_SPACED}|(?:[{UNSPACED}]\p{{M}}*)+|\X")


def tokens_of(text: str, by_dictionary: bool) -> list[str]:
    """Return the words, signs and spaces that join to give a text.

    A script without spaces is cut by ICU's dictionaries if `by_dictionary`, or else by letter.
    """
    ends = {match.end() for match in (_BY_RUN if by_dictionary else _BY_CHARACTER).finditer(text)}
    ends |= word_boundaries(text) if by_dictionary else set()
    return [text[start:end] for start, end in pairwise(sorted({0, *ends}))]


def count_words(tokens: Iterable[str]) -> int:
    """Return how many tokens are words or numbers."""
    return sum(token[0].isalnum() for token in tokens)


def mark_differences(first: list[str], second: list[str]) -> tuple[Marked, Marked]:
    """Return two tokenised texts, with the stretches that they do not share marked."""
    words = [[token for token in tokens if not token.isspace()] for tokens in (first, second)]
    blocks = SequenceMatcher(None, words[0], words[1], autojunk=False).get_matching_blocks()
    shared_by_first = {block.a + offset for block in blocks for offset in range(block.size)}
    shared_by_second = {block.b + offset for block in blocks for offset in range(block.size)}
    return _marked(first, shared_by_first), _marked(second, shared_by_second)


def is_right_to_left(texts: Iterable[str]) -> bool:
    """Return whether most of the letters of some texts are written from right to left."""
    classes = Counter(map(unicodedata.bidirectional, "".join(texts)))
    return classes["R"] + classes["AL"] > classes["L"]


def _marked(tokens: list[str], shared: set[int]) -> Marked:
    """Join tokens into pieces. `shared` numbers the tokens that are not spaces."""
    places = [place for place, token in enumerate(tokens) if not token.isspace()]
    differing = {place for number, place in enumerate(places) if number not in shared}
    differing |= {x + 1 for x in differing if x + 2 in differing and tokens[x + 1].isspace()}
    pieces = groupby(range(len(tokens)), differing.__contains__)
    return [("".join(tokens[place] for place in piece), differs) for differs, piece in pieces]
