"""Vocabularies of whole words or characters, as SongNet and ELMo have."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import regex

from seqmill.data.cache import cached_json
from seqmill.data.corpus import Corpus
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint, read_json
from seqmill.utils.formats import StoredFormat
from seqmill.utils.limits import VOCABULARY_BYTES

# A token is a character, a word or punctuation mark, or whatever white space separates.
Unit = Literal["characters", "words", "spaces"]

WORDS_FILE = "words.json"
_FORMAT = StoredFormat()  # The file is in its first format, so it has no migrations.
_LETTERS = r"[\p{L}\p{M}\p{N}]+"
_TOKEN_PATTERNS = {
    "characters": regex.compile(r"(?!\n)\X"),
    # An apostrophe may begin a word, as in 'tis; and a number keeps its separators.
    "words": regex.compile(
        rf"\d+(?:[.,]\d+)+|['’]?{_LETTERS}(?:['’-]{_LETTERS})*|-{{2,}}|\.{{2,}}|(?!\s)\X"
    ),
}
_SPACES = regex.compile(r"[^\S\n]+")
# This matches a space before closing punctuation or after opening punctuation, except where
# removing it would merge two tokens into a number or an ellipsis.
_SPACE_AT_PUNCTUATION = regex.compile(
    r" (?=[,;:!?)\]”।॥،؛؟።፣፤፥፦፧])|(?<![.\d]) (?=\.)|(?<=\d) (?=\.(?: |$))|(?<=[(\[“]) "
)


def split_text(text: str, unit: Unit) -> list[str]:
    """Split a text into tokens. Among characters, each inner run of spaces is one token."""
    if unit == "spaces":
        return text.split()
    return _TOKEN_PATTERNS[unit].findall(_SPACES.sub(" ", text.strip()))


def join_text(pieces: Sequence[str], unit: Unit) -> str:
    """Join tokens into a text that `split_text` would split into the same tokens."""
    if unit == "words":
        return _SPACE_AT_PUNCTUATION.sub("", " ".join(pieces))
    separator = "" if unit == "characters" else " "
    return separator.join(pieces)


class WordTokenizer(Tokenizer):
    """A vocabulary of special tokens followed by whole words or characters.

    The first three special tokens are BOS, EOS and the unknown token. A special token's name
    typed in a text is an ordinary word.
    """

    start = 0
    eos = 1
    unk = 2

    def __init__(self, special_tokens: Sequence[str], words: Iterable[str], unit: Unit) -> None:
        self.reserved = list(special_tokens)
        self.words = list(words)
        self.unit = unit
        self._symbols = [*special_tokens, *self.words]
        self._word_ids = {word: index for index, word in enumerate(self.words, len(special_tokens))}
        self.size = len(self._symbols)
        self.special_ids = frozenset(range(len(special_tokens))) - {self.unk}

    @classmethod
    def open(cls, path: Path) -> "WordTokenizer":
        """Read a vocabulary that was saved as `words.json`."""
        content = _FORMAT.upgrade(read_json(path, VOCABULARY_BYTES), path)
        special_tokens = content.get("markers")
        words = content.get("words")
        unit = content.get("unit")
        if not (
            isinstance(special_tokens, list) and isinstance(words, list) and unit in get_args(Unit)
        ):
            raise InputError(f"{path} needs the lists `markers` and `words`, and a `unit`")
        return cls(list(map(str, special_tokens)), map(str, words), unit)  # type: ignore[arg-type]

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The JSON file of the unit, the special tokens and the words, under its file name."""
        content = {
            "format": _FORMAT.version,
            "unit": self.unit,
            "markers": self.reserved,
            "words": self.words,
        }
        return {WORDS_FILE: json.dumps(content, ensure_ascii=False).encode()}

    def with_added_tokens(self, tokens: Iterable[str], tags: Sequence[str] = ()) -> "WordTokenizer":
        """Return a copy with the new words appended, or raise if there are any tags."""
        if tags:
            raise InputError("tokenizer.add_tags: this task has no use for tags")
        new_words = [token for token in dict.fromkeys(tokens) if token not in self._word_ids]
        return WordTokenizer(self.reserved, [*self.words, *new_words], self.unit)

    def ids(self, pieces: Iterable[str]) -> list[int]:
        """Return the id of each word, or the unknown token's if the vocabulary lacks it."""
        return [self._word_ids.get(piece, self.unk) for piece in pieces]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text's words or characters."""
        return [self.ids(self.split(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, special tokens included."""
        return self.join(self.pieces(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the word, character or special token of each id."""
        return [self._symbols[index] for index in ids]

    def split(self, text: str) -> list[str]:
        """Split a text into words or characters, according to the vocabulary's unit."""
        return split_text(text, self.unit)

    def join(self, pieces: Sequence[str]) -> str:
        """Join words or characters into text, according to the vocabulary's unit."""
        return join_text(pieces, self.unit)


def sort_by_count(counts: dict[str, int]) -> dict[str, int]:
    """Sort word counts, the commonest first.

    Ties go by spelling, so that the order of a corpus does not matter.
    """
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def count_words(corpus: Corpus, unit: Unit, cache: Path | None) -> dict[str, int]:
    """Count every word of a corpus, the commonest first, using the `cache` folder if given."""

    def count() -> dict[str, int]:
        """Read the corpus, and return its sorted counts."""
        counter: Counter[str] = Counter()
        for row in corpus:
            for cell in row.cells:
                counter.update(split_text(cell, unit))
        return sort_by_count(counter)

    if cache is None:
        return count()
    name = fingerprint(_FORMAT.version, corpus.fingerprint, unit)
    return cached_json(cache, f"counts-{name}", count)
