"""Vocabularies of whole words or characters, as SongNet and ELMo have."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import regex

from seqmill.data.corpus import Corpus
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, fingerprint, read_json, write_json
from seqmill.utils.formats import StoredFormat
from seqmill.utils.messages import log

Unit = Literal["characters", "words", "spaces"]

FILE = "words.json"
_FORMAT = StoredFormat()  # The file is in its first format, so it has no migrations.
_LETTERS = r"[\p{L}\p{M}\p{N}]+"
_PATTERNS = {
    "characters": regex.compile(r"(?!\n)\X"),
    # An apostrophe may begin a word, as in 'tis; and a number keeps its separators.
    "words": regex.compile(
        rf"\d+(?:[.,]\d+)+|['’]?{_LETTERS}(?:['’-]{_LETTERS})*|-{{2,}}|\.{{2,}}|(?!\s)\X"
    ),
}
_SPACES = regex.compile(r"[^\S\n]+")
_LOOSE = regex.compile(r" (?=[,;:!?)\]”])|(?<![.\d]) (?=\.)|(?<=\d) (?=\.(?: |$))|(?<=[(\[“]) ")


def cut_text(text: str, unit: Unit) -> list[str]:
    """Among characters, each run of spaces inside the text is one of them."""
    if unit == "spaces":
        return text.split()
    return _PATTERNS[unit].findall(_SPACES.sub(" ", text.strip()))


def join_text(pieces: Sequence[str], unit: Unit) -> str:
    """A text that `cut_text` gives these pieces of."""
    if unit == "words":
        return _LOOSE.sub("", " ".join(pieces))
    return ("" if unit == "characters" else " ").join(pieces)


class WordTokenizer(Tokenizer):
    """The first markers are those of a start, an end and an unknown word. No text becomes one."""

    start, eos, unk = 0, 1, 2

    def __init__(self, markers: Sequence[str], words: Iterable[str], unit: Unit) -> None:
        self.reserved, self.words, self.unit = list(markers), list(words), unit
        self._symbols = [*markers, *self.words]
        self._typed = {word: index for index, word in enumerate(self.words, len(markers))}
        self.size, self.special_ids = (
            len(self._symbols),
            frozenset(range(len(markers))) - {self.unk},
        )

    @classmethod
    def open(cls, path: Path) -> "WordTokenizer":
        content = _FORMAT.upgrade(read_json(path), path)
        markers, words, unit = (content.get(name) for name in ("markers", "words", "unit"))
        if not (isinstance(markers, list) and isinstance(words, list) and unit in get_args(Unit)):
            raise InputError(f"{path} needs lists of markers and of words, and a unit")
        return cls([*map(str, markers)], map(str, words), unit)  # type: ignore[arg-type]

    @cached_property
    def files(self) -> dict[str, bytes]:
        content = {"unit": self.unit, "markers": self.reserved, "words": self.words}
        return {
            FILE: json.dumps({"format": _FORMAT.version} | content, ensure_ascii=False).encode()
        }

    def adding(self, tokens: Iterable[str], tags: Sequence[str] = ()) -> "WordTokenizer":
        if tags:
            raise InputError("tokenizer.add_tags: this task has no use for tags")
        new = [token for token in dict.fromkeys(tokens) if token not in self._typed]
        return WordTokenizer(self.reserved, [*self.words, *new], self.unit)

    def ids(self, pieces: Iterable[str]) -> list[int]:
        return [self._typed.get(piece, self.unk) for piece in pieces]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.ids(self.split(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.join(self.pieces(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._symbols[index] for index in ids]

    def split(self, text: str) -> list[str]:
        return cut_text(text, self.unit)

    def join(self, pieces: Sequence[str]) -> str:
        return join_text(pieces, self.unit)


def by_count(counts: dict[str, int]) -> dict[str, int]:
    """The commonest first. Ties go by spelling, so that the order of a corpus does not matter."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def count_words(corpus: Corpus, unit: Unit, cache: Path | None) -> dict[str, int]:
    """Every word of a corpus with its count, the commonest first."""
    path = cache and cache / f"counts-{fingerprint(_FORMAT.version, corpus.fingerprint, unit)}.json"
    if path and path.is_file():
        try:
            return read_json(path)
        except InputError:
            log.warning("%s is damaged, and will be rebuilt", path)
    counter = Counter[str]()
    for row in corpus:
        for cell in row.cells:
            counter.update(cut_text(cell, unit))
    counts = by_count(counter)
    if path:
        with atomic_write(path) as tmp_path:
            write_json(tmp_path, counts)
    return counts
