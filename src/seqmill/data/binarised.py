"""The `data-bin` folders that fairseq-preprocess writes, in both index formats."""

import glob
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from seqmill.data.corpus import Corpus, Row
from seqmill.data.matching import KeyedExample, text_key
from seqmill.data.tables.columns import ReadOptions, Rows
from seqmill.data.tokenizers.base import Pieces, Tokenizer
from seqmill.data.tokenizers.dictionary import Dictionary, read_symbols
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint, user_path
from seqmill.utils.messages import counted

_MMAP_MAGIC = b"MMIDIDX\0\0"
_MMAP_HEADER_BYTES = 26  # The magic, a version, a dtype code and the number of sentences.
_LEGACY_MAGIC = b"TNTIDX\0\0"
_LEGACY_HEADER_BYTES = 48  # The magic and five 64-bit numbers.
_DTYPES_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
# An index is named like train.de-en.de.idx.
_INDEX_NAME = re.compile(r"(?P<split>[^.]+)\.(?P<pair>[^.]+)\.(?P<language>[^.]+)\.idx")


class BinarisedSide:
    """The sentences of one language: a `.bin` file of token ids, with its `.idx` file."""

    def __init__(self, path: Path, dictionary: Path) -> None:
        """Map the `.bin` file at `path` into memory, and raise if it does not fit its index."""
        self.path = path
        self._dictionary = dictionary
        index_path = path.with_suffix(".idx")
        try:
            self._read_index(np.memmap(index_path, np.uint8, "r"))
            self._ids = np.asarray(np.memmap(path, self._dtype, "r"))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{index_path} and {path.name} are not a whole fairseq data set"
            ) from error
        ends = self._starts + self._lengths
        if len(self) > 0 and not (0 <= self._starts.min() <= ends.max() <= len(self._ids)):
            raise InputError(f"{path} is shorter than {index_path.name} says; it may be cut off")

    def _read_index(self, index: np.ndarray) -> None:
        """Read the ids' dtype, and each sentence's start and length, from an index's bytes."""
        if index[: len(_MMAP_MAGIC)].tobytes() == _MMAP_MAGIC:
            header = np.frombuffer(index, "<u8,u1,<u8", 1, len(_MMAP_MAGIC)).item()
            _, dtype_code, sentences = header
            self._dtype = np.dtype(_DTYPES_BY_CODE[dtype_code])
            self._first_id = 0
            self._lengths: np.ndarray = np.frombuffer(index, "<i4", sentences, _MMAP_HEADER_BYTES)
            byte_starts = np.frombuffer(index, "<i8", sentences, _MMAP_HEADER_BYTES + 4 * sentences)
            self._starts = byte_starts // self._dtype.itemsize
        elif index[: len(_LEGACY_MAGIC)].tobytes() == _LEGACY_MAGIC:
            header = np.frombuffer(index, "<u8", 5, len(_LEGACY_MAGIC)).tolist()
            _, dtype_code, _, sentences, _ = header
            self._dtype = np.dtype(_DTYPES_BY_CODE[dtype_code])
            self._first_id = 1  # The format comes from Lua, which counts from 1.
            bounds_offset = _LEGACY_HEADER_BYTES + 8 * (sentences + 1)
            bounds = np.frombuffer(index, "<i8", sentences + 1, bounds_offset)
            self._starts = bounds[:-1]
            self._lengths = np.diff(bounds)
        else:
            raise ValueError("unknown magic")

    def __len__(self) -> int:
        """Return the number of sentences."""
        return len(self._lengths)

    def __iter__(self) -> Iterator[Pieces]:
        """Yield each sentence as its dictionary's symbols, without the final EOS token."""
        symbols = dict(enumerate(read_symbols(self._dictionary), self._first_id))
        eos = Dictionary.eos + self._first_id
        for number, (start, length) in enumerate(zip(self._starts, self._lengths, strict=True), 1):
            ids = self._ids[start : start + length].tolist()
            if ids and ids[-1] == eos:
                ids.pop()
            try:
                yield Pieces(" ".join(map(symbols.__getitem__, ids)))
            except KeyError as error:
                raise InputError(
                    f"{self.path}:{number}: has the id {error.args[0] - self._first_id:,}, but "
                    f"{self._dictionary} gives only {counted(len(symbols), 'symbol')}"
                ) from None


@dataclass(frozen=True)
class BinarisedCorpus(Corpus):
    """The sentence pairs of one split of a fairseq `data-bin` folder.

    The cells are `Pieces` and not ids, so that a model with another dictionary gets its own ids.
    """

    dictionaries: tuple[Path, Path]  # The source's and the target's.
    is_text: ClassVar[bool] = False

    @classmethod
    def at(cls, key: str, location: str | Path, default_split: str) -> Self | None:
        """Return the binarised corpus that `location` names, or None if it names none.

        `location` is FOLDER, FOLDER/SPLIT or FOLDER/SPLIT.SOURCE-TARGET. `key` is the recipe key
        or option that gave it, for messages.
        """
        path = user_path(location)
        folder = path if path.is_dir() else path.parent
        name = default_split if path.is_dir() else path.name
        split, _, requested_pair = name.partition(".")
        indexes = _find_indexes(folder)
        pairs = sorted({index["pair"] for index in indexes if index["split"] == split})
        is_other_file = path.is_file() and not (pairs and path.suffix in (".bin", ".idx"))
        is_other_glob = glob.has_magic(name) and not pairs
        if not indexes or is_other_file or is_other_glob:
            return None
        pair = _choose_pair(pairs, requested_pair)
        if pair is None:
            choices = sorted({f"{folder / index['split']}.{index['pair']}" for index in indexes})
            raise InputError(f"{key}={location}: name one of {', '.join(choices)}")
        languages = (index["language"] for index in indexes if index["pair"] == pair)
        source, target = _split_pair(requested_pair or pair, languages)
        parts = _find_parts(folder, split, pair, (source, target))
        dictionaries = (folder / f"dict.{source}.txt", folder / f"dict.{target}.txt")
        return cls(key, parts, {"source": "", "target": ""}, ReadOptions(), dictionaries)

    def side(self, column: int, part: int = 0) -> BinarisedSide:
        """Open the source (column 0) or the target (column 1) of one part."""
        return BinarisedSide(self.parts[part][column], self.dictionaries[column])

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raise unless the tokenizer is a fairseq dictionary."""
        if not isinstance(tokenizer, Dictionary):
            raise InputError(
                f"{self.key}: {self.parts[0][0].parent} holds fairseq's tokens, and this model has "
                "a tokenizer of its own; give it the raw text"
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the checksums of the dictionaries and of every `.bin` and `.idx` file."""
        paths = [path for part in self.parts for path in self._files_of(part)]
        return fingerprint([self._watch.checksum(path) for path in paths])

    def keyed_units(self) -> Iterator[tuple[list[Row], list[KeyedExample]]]:
        """Yield each pair with the keys of its sides, as text without the marks of subwords."""
        for row in self:
            texts = (cell.replace("@@ ", "").replace("▁", "") for cell in row.cells)
            yield [row], [KeyedExample(row.line, *map(text_key, texts))]

    def _files_of(self, part: tuple[Path, ...]) -> list[Path]:
        """Return the dictionaries, and one part's `.bin` and `.idx` files."""
        return [*self.dictionaries, *part, *(path.with_suffix(".idx") for path in part)]

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Return a part's numbered sentence pairs, or raise if its sides differ in length."""
        source, target = map(BinarisedSide, part, self.dictionaries)
        if len(source) != len(target):
            raise InputError(
                f"{self.key}: {source.path} has {counted(len(source), 'sentence')} but "
                f"{target.path} has {len(target):,}"
            )
        return enumerate(zip(source, target, strict=True), 1)


def _find_indexes(folder: Path) -> list[re.Match[str]]:
    """Return the name of each index in a folder, parsed into its split, pair and language."""
    matches = (_INDEX_NAME.fullmatch(path.name) for path in folder.glob("*.idx"))
    return [match for match in matches if match]


def _choose_pair(pairs: list[str], requested: str) -> str | None:
    """Return which of `pairs` serves the requested direction, either way round, or else None.

    If no direction is requested, there must be only one pair to choose from.
    """
    if not requested:
        return pairs[0] if len(pairs) == 1 else None
    reverse = "-".join(reversed(requested.split("-")))
    return next((pair for pair in (requested, reverse) if pair in pairs), None)


def _split_pair(pair: str, languages: Iterable[str]) -> tuple[str, str]:
    """Split "SOURCE-TARGET" in two, at the first of the files' `languages` that it contains.

    A language's own name may hold a hyphen, so the files must say where the pair divides.
    """
    before, match, after = next(
        pair.partition(pattern)
        for language in languages
        for pattern in (f"{language}-", f"-{language}")
        if pattern in pair
    )
    return (before, match[1:]) if before else (match[:-1], after)


def _find_parts(
    folder: Path, split: str, pair: str, languages: tuple[str, str]
) -> list[tuple[Path, ...]]:
    """Return a split's `.bin` files, as a source and a target for each part."""

    def paths_of(name: str) -> tuple[Path, ...]:
        """Return the source's and the target's `.bin` paths for the part with this name."""
        return tuple(folder / f"{name}.{pair}.{language}.bin" for language in languages)

    parts = [paths_of(split)]
    if split == "train":  # As in fairseq, train goes on in train1, train2, ...
        for number in count(1):
            part = paths_of(f"train{number}")
            if not part[0].exists():
                break
            parts.append(part)
    return parts
