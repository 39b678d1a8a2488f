"""The `data-bin` folders that fairseq-preprocess writes, in both index formats."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from seqmill.data.corpus import Corpus
from seqmill.data.tables.columns import Reading, Rows
from seqmill.data.tokenizers.base import Pieces, Tokenizer
from seqmill.data.tokenizers.dictionary import Dictionary, read_symbols
from seqmill.utils.errors import InputError
from seqmill.utils.files import checksum, fingerprint
from seqmill.utils.messages import counted

_MAPPED, _LEGACY = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_NAME = re.compile(r"(?P<split>[^.]+)\.(?P<pair>[^.]+)\.(?P<language>[^.]+)\.idx")


class BinarisedSide:
    """One `.bin` file with its `.idx`."""

    def __init__(self, path: Path, dictionary: Path) -> None:
        self.path, self._dictionary, index = path, dictionary, path.with_suffix(".idx")
        try:
            self._read_index(np.memmap(index, np.uint8, "r"))
            self._ids = np.asarray(np.memmap(path, self._dtype, "r"))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        except (ValueError, KeyError) as error:
            raise InputError(f"{index} and {path.name} are not a whole fairseq data set") from error
        ends = self._starts + self._lengths
        if len(self) and not (0 <= self._starts.min() <= ends.max() <= len(self._ids)):
            raise InputError(f"{path} is shorter than {index.name} says; it may be cut off")

    def _read_index(self, index: np.ndarray) -> None:
        if index[: len(_MAPPED)].tobytes() == _MAPPED:
            _, code, size = np.frombuffer(index, "<u8,u1,<u8", 1, len(_MAPPED)).item()
            self._dtype, self._excess = np.dtype(_DTYPES[code]), 0
            self._lengths: np.ndarray = np.frombuffer(index, "<i4", size, 26)
            self._starts = np.frombuffer(index, "<i8", size, 26 + 4 * size) // self._dtype.itemsize
        elif index[: len(_LEGACY)].tobytes() == _LEGACY:
            _, code, _, size, _ = np.frombuffer(index, "<u8", 5, len(_LEGACY)).tolist()
            self._dtype, self._excess = np.dtype(_DTYPES[code]), 1  # Lua counted from 1.
            bounds = np.frombuffer(index, "<i8", size + 1, 48 + 8 * (size + 1))
            self._starts, self._lengths = bounds[:-1], np.diff(bounds)
        else:
            raise ValueError("unknown magic")

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[Pieces]:
        symbols = dict(enumerate(read_symbols(self._dictionary), self._excess))
        for number, (start, length) in enumerate(zip(self._starts, self._lengths, strict=True), 1):
            ids = self._ids[start : start + length].tolist()
            if ids[-1:] == [Dictionary.eos + self._excess]:
                ids.pop()
            try:
                yield Pieces(" ".join(map(symbols.__getitem__, ids)))
            except KeyError as error:
                raise InputError(
                    f"{self.path}:{number}: has the id {error.args[0] - self._excess:,}, but "
                    f"{self._dictionary} gives only {counted(len(symbols), 'symbol')}"
                ) from None


@dataclass(frozen=True)
class Binarised(Corpus):
    """Its cells are `Pieces`, so that a model with another dictionary gets its own ids."""

    dictionaries: tuple[Path, Path]
    is_text: ClassVar[bool] = False

    @classmethod
    def at(cls, key: str, location: str | Path, default_split: str) -> Self | None:
        """The data that FOLDER, FOLDER/SPLIT or FOLDER/SPLIT.SOURCE-TARGET names, if any."""
        path = Path(location).expanduser()
        folder, name = (path, default_split) if path.is_dir() else (path.parent, path.name)
        files = [match for file in folder.glob("*.idx") if (match := _NAME.fullmatch(file.name))]
        split, _, wanted = name.partition(".")
        pairs = sorted({file["pair"] for file in files if file["split"] == split})
        own_file = pairs and path.suffix in (".bin", ".idx")
        if not files or (path.is_file() and not own_file) or (glob.has_magic(name) and not pairs):
            return None
        backwards = "-".join(wanted.split("-")[::-1])
        fitting = [pair for pair in (wanted, backwards) if pair in pairs][:1] if wanted else pairs
        if len(fitting) != 1:
            present = sorted({f"{folder / file['split']}.{file['pair']}" for file in files})
            raise InputError(f"{key}={location}: name one of {', '.join(present)}")
        (pair,) = fitting
        # A language's own name may hold a hyphen, so the files must say where the pair divides.
        sides = next(
            (wanted or pair).partition(mark)
            for file in files
            if file["pair"] == pair
            for mark in (f"{file['language']}-", f"-{file['language']}")
            if mark in (wanted or pair)
        )
        languages = [sides[0], sides[1][1:]] if sides[0] else [sides[1][:-1], sides[2]]
        # As in fairseq, train goes on in train1, train2, ...
        splits = (f"{split}{number or ''}" for number in count())
        parts = ([folder / f"{x}.{pair}.{language}.bin" for language in languages] for x in splits)
        found = [next(parts), *takewhile(lambda part: split == "train" and part[0].exists(), parts)]
        source, target = (folder / f"dict.{language}.txt" for language in languages)
        return cls(
            key,
            [tuple(part) for part in found],
            {"source": "", "target": ""},
            Reading(),
            (source, target),
        )

    def side(self, column: int, part: int = 0) -> BinarisedSide:
        return BinarisedSide(self.parts[part][column], self.dictionaries[column])

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Dictionary):
            raise InputError(
                f"{self.key}: {self.parts[0][0].parent} holds fairseq's tokens, and this model has "
                "a tokenizer of its own; give it the raw text"
            )

    @cached_property
    def fingerprint(self) -> str:
        binaries = [path for part in self.parts for path in part]
        paths = [*self.dictionaries, *binaries, *(path.with_suffix(".idx") for path in binaries)]
        try:
            return fingerprint([checksum(path) for path in paths])
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error

    def _read(self, part: tuple[Path, ...]) -> Rows:
        source, target = map(BinarisedSide, part, self.dictionaries)
        if len(source) != len(target):
            raise InputError(
                f"{self.key}: {source.path} has {counted(len(source), 'sentence')} but "
                f"{target.path} has {len(target):,}"
            )
        return enumerate(zip(source, target, strict=True), 1)
