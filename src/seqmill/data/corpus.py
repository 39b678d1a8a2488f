"""A corpus: rows of text from paired line files or from tables, each with its place."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from seqmill.data.tables.any_kind import kind_of, read_table
from seqmill.data.tables.columns import Columns, Reading, Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.recipe.data import CorpusSection, Files
from seqmill.utils.errors import InputError
from seqmill.utils.files import checksum, fingerprint
from seqmill.utils.messages import counted
from seqmill.utils.text import read_lines


class Row(NamedTuple):
    part: int
    line: int
    cells: tuple[Any, ...]  # Texts, unless the corpus has an `encode` of its own.


@dataclass(frozen=True)
class Corpus:
    key: str  # The recipe key that names it, for messages.
    parts: list[tuple[Path, ...]]  # Each is one table, or one line file for each column.
    columns: Columns
    reading: Reading
    prefix: str = field(default="", kw_only=True)  # Goes before every first cell that has text.

    text_columns: ClassVar[int | None] = None  # How many first columns are text, if not all.
    is_text: ClassVar[bool] = True  # False if it was tokenised elsewhere.
    may_be_empty: ClassVar[bool] = False  # Whether a file may give no row.

    @classmethod
    def find(cls, key: str, files: Files, columns: Columns, reading: Reading) -> Self:
        """Find the files that a recipe names, without reading them."""
        if files.path is not None:
            if files.source is not None or files.target is not None:
                raise InputError(f"give {key} or {key}.source and {key}.target, not both")
            return cls(key, [(path,) for path in expand(key, files.path)], columns, reading)
        if files.source is None or files.target is None:
            missing = "source" if files.source is None else "target"
            raise InputError(f"{key}.{missing} is missing: line files come in pairs")
        sources = expand(f"{key}.source", files.source)
        targets = expand(f"{key}.target", files.target)
        if len(sources) != len(targets):
            raise InputError(
                f"{key}.source matches {counted(len(sources), 'file')} "
                f"but {key}.target matches {len(targets)}"
            )
        return cls(key, list(zip(sources, targets, strict=True)), columns, reading)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the files' bytes or the way they are read, and not with their names."""
        try:
            sums = [[checksum(path) for path in part] for part in self.parts]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        tables = [part[0] for part in self.parts if len(part) == 1 and self.is_text]
        kinds = [kind_of(path, self.reading.encoding) for path in tables]
        return fingerprint(sums, kinds, list(self.columns.values()), self.reading, self.prefix)

    @property
    def holds_pairs(self) -> bool:
        return [*self.columns] == ["source", "target"]

    @property
    def first(self) -> "Corpus":
        """Of the corpora that it was gathered from."""
        return self

    @property
    def starts(self) -> dict[str, int]:
        """The first part of each of those, by name."""
        return {"": 0}

    def units(self) -> Iterator[list[Row]]:
        """The rows, in the groups that are kept or left out together."""
        return ([row] for row in self)

    def gap(self, unit: list[Row]) -> list[Row]:
        """What must stand where a unit was cut out, and after one that stands alone."""
        return []

    def check(self) -> None:
        """Raise what reading it would."""
        for _ in self if self.is_text else ():
            pass

    def __iter__(self) -> Iterator[Row]:
        for index, part in enumerate(self.parts):
            line = 0
            for line, cells in self._read(part):
                if self.prefix and cells[0].strip():
                    cells = (self.prefix + cells[0], *cells[1:])
                yield Row(index, line, cells)
            if not line and not self.may_be_empty:
                raise InputError(f"{self.key}: {part[0]} holds no examples")

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        return encode_cells(tokenizer if column else tokenizer.source, cells)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse one that cannot take these cells. Any can take text."""

    def where(self, part: int, line: int, column: int = 0) -> str:
        """`file:line` of one cell."""
        paths = self.parts[part]
        return f"{paths[min(column, len(paths) - 1)]}:{line}"

    def _read(self, part: tuple[Path, ...]) -> Rows:
        if len(part) == 1:
            yield from read_table(part[0], self.columns, self.reading)
            return
        rows = zip_longest(*(read_lines(path, self.reading.encoding) for path in part))
        for number, cells in enumerate(rows, 1):
            if None in cells:
                first, second = (_length(path, self.reading.encoding) for path in part)
                raise InputError(f"{self.key}: {first} but {second}; they must pair line for line")
            yield number, cells


def reading_of(data: CorpusSection) -> Reading:
    return Reading(data.encoding, data.delimiter, data.quoted)


def encode_cells(tokenizer: Tokenizer, cells: list[str]) -> list[list[int]]:
    """Like `Tokenizer.encode`, but white space alone is nothing."""
    return tokenizer.encode([cell if cell.strip() else "" for cell in cells])


def _length(path: Path, encoding: str) -> str:
    lines = last_with_text = 0
    for lines, line in enumerate(read_lines(path, encoding), 1):
        last_with_text = lines if line.strip() else last_with_text
    blank = f" ({lines - last_with_text:,} blank at the end)" if last_with_text < lines else ""
    return f"{path} has {counted(lines, 'line')}{blank}"


def expand(key: str, pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    # A name that exists is that file, whatever brackets or stars it holds.
    paths = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not paths:
        raise InputError(f"{key}: there is no file {pattern}")
    for path in paths:
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise InputError(f"{key}: {path} is {kind}; name a file or a glob")
        if path.stat().st_size == 0:
            raise InputError(f"{key}: {path} is empty")
    return paths
