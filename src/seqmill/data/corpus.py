"""A corpus: rows of text from paired line files or from tables, each with its file and line."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from seqmill.data.matching import COMMON_SOURCE, COMMON_TARGET, Commonness, KeyedExample, text_key
from seqmill.data.tables.any_kind import kind_of, read_table
from seqmill.data.tables.columns import Columns, Keys, ReadOptions, Rows
from seqmill.data.tables.given import GivenTable, is_given, place
from seqmill.data.tables.grid import is_numbered
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.watching import FileWatch
from seqmill.recipe.data import CorpusSection, SplitFiles
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint, user_path
from seqmill.utils.messages import counted
from seqmill.utils.text import read_lines

_NUMBER = re.compile(r"[\s\d.+-]*")
_WILDCARD = re.compile(r"(\*+/?|\?|\[!?.[^]]*\])")


class Row(NamedTuple):
    """One record of a corpus, such as a sentence pair, with the location that it was read from."""

    part: int  # An index into `Corpus.parts`.
    line: int  # Lines are counted from 1.
    cells: tuple[Any, ...]  # These are texts, unless the corpus overrides `encode`.


@dataclass(frozen=True)
class Corpus:
    """A set of files that are read lazily, as rows with one cell for each column.

    A subclass for another file format overrides `_read`, and also `encode` if its cells are not
    plain text.
    """

    key: str  # The recipe key that names the corpus, for messages.
    parts: list[tuple[Path, ...]]  # Each is one table, or one line file for each column.
    columns: Columns
    reading: ReadOptions
    prefix: str = field(default="", kw_only=True)  # This precedes every first cell that has text.
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # On examples that were left out.

    text_columns: ClassVar[int | None] = None  # How many leading columns are text, if not all.
    is_text: ClassVar[bool] = True  # This is False if another program tokenised the corpus.
    may_be_empty: ClassVar[bool] = False  # Whether a file may give no row.
    slice_share: ClassVar[float] = 0.02  # A held-out slice takes at most this share of characters.

    @classmethod
    def find(cls, key: str, files: SplitFiles, columns: Columns, reading: ReadOptions) -> Self:
        """Find the files that the recipe names under `key`, without reading them."""
        if files.path is not None:
            if files.source is not None or files.target is not None:
                raise InputError(f"give {key} or {key}.source and {key}.target, not both")
            return cls(key, [(path,) for path in expand_glob(key, files.path)], columns, reading)
        if files.source is None or files.target is None:
            missing = "source" if files.source is None else "target"
            raise InputError(f"{key}.{missing} is missing: line files come in pairs")
        sources = expand_glob(f"{key}.source", files.source)
        targets = expand_glob(f"{key}.target", files.target)
        if len(sources) != len(targets):
            raise InputError(
                f"{key}.source matches {counted(len(sources), 'file')} "
                f"but {key}.target matches {len(targets)}"
            )
        source_stems, target_stems = _stems(files.source, sources), _stems(files.target, targets)
        target_of = dict(zip(target_stems, targets, strict=True))
        if sorted(source_stems) == sorted(target_of):
            targets = [target_of[stem] for stem in source_stems]
        elif reading.strict:
            alone = next(
                (x for x, y in zip(sources, source_stems, strict=True) if y not in target_of),
                sources[0],
            )
            raise InputError(
                f"{key}: no file of {key}.target is named like {alone}; rename the files"
                + reading.keys.or_leniently("pair them in name order")
            )
        return cls(key, list(zip(sources, targets, strict=True)), columns, reading)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' bytes and of how they are read, which ignores their names."""
        checksums = [[self._watch.checksum(path) for path in part] for part in self.parts]
        tables = [part[0] for part in self.parts if len(part) == 1 and self.is_text]
        kinds = [kind_of(path, self.reading) for path in tables]
        reading = self.reading._replace(keys=Keys())
        return fingerprint(checksums, kinds, list(self.columns.values()), reading, self.prefix)

    @cached_property
    def _watch(self) -> FileWatch:
        """The guard that every pass reads the very bytes that `fingerprint` is a hash of."""
        return FileWatch()

    @property
    def holds_pairs(self) -> bool:
        """Whether each row is a source and a target."""
        return list(self.columns) == ["source", "target"]

    @property
    def is_readable(self) -> bool:
        """Whether the rows can be read yet, which those of token ids need a vocabulary for."""
        return True

    @property
    def example_noun(self) -> str:
        """The word for one example in messages."""
        return "pair" if self.holds_pairs else "example"

    @property
    def commonness(self) -> tuple[Commonness | None, Commonness | None]:
        """When each of an example's two texts is too common to identify it, if it ever is."""
        return COMMON_SOURCE, COMMON_TARGET if self.holds_pairs else None

    @property
    def first(self) -> "Corpus":
        """The first corpus that this one was made from, or itself if it is read from files."""
        return self

    @property
    def starts(self) -> dict[str, int]:
        """The index in `parts` at which each member corpus begins, by name. A lone one is ""."""
        return {"": 0}

    def units(self) -> Iterator[list[Row]]:
        """Yield the rows in units: the groups that are held out or deduplicated together."""
        return ([row] for row in self)

    def gap(self, unit: list[Row]) -> list[Row]:
        """Return the separator rows that replace a removed unit, or follow a held-out one."""
        return []

    def keyed_units(self) -> Iterator[tuple[list[Row], list[KeyedExample]]]:
        """Yield each unit with the keys by which its examples are matched with others.

        A pair's two texts are its sides. Any other row has its first cell and all its cells, and
        matches only rows of tables, since a model that has read a text has not seen its label.
        """
        holds_pairs = self.holds_pairs
        for row in self:
            first, *others = row.cells
            if holds_pairs:
                first, second = first.removeprefix(self.prefix), others[0]
            else:
                first, second = first.strip() and f"\0{first}", "\0".join(("", *row.cells, ""))
            yield [row], [KeyedExample(row.line, text_key(first), text_key(second))]

    def select(self, unit: list[Row], flags: Iterator[int]) -> list[Row]:
        """Take a flag for each example of a unit, and return the rows of those that are set."""
        return unit if next(flags) else self.gap(unit)

    def never_held_out(self) -> list[int]:
        """Return the numbers of the examples that training cannot spare for a held-out slice."""
        return []

    def is_left_out(self, name: str) -> bool:
        """Return whether all of the member corpus `name` is validation data."""
        return False

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows of every part in order, reading the files afresh."""
        for index, part in enumerate(self.parts):
            line_number = 0
            with self._watch.reading(self._files_of(part)):
                rows = self._read(part)
                if len(part) == 1 and is_numbered(self.columns):
                    rows = self._refuse_ids(part[0], rows)
                for line_number, cells in rows:
                    if self.prefix and cells[0].strip():
                        cells = (self.prefix + cells[0], *cells[1:])
                    yield Row(index, line_number, cells)
            if line_number == 0 and not self.may_be_empty:
                raise InputError(f"{self.key}: {part[0]} holds no examples")

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        """Return the token ids of some cells of one column. Column 0 is the source side."""
        return encode_cells(tokenizer.source if column == 0 else tokenizer, cells)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raise if the tokenizer cannot encode this corpus's cells. Any can encode plain text."""

    def where(self, part: int, line: int, column: int = 0) -> str:
        """Return the location of one cell as `file:line`, for messages."""
        paths = self.parts[part]
        return place(paths[min(column, len(paths) - 1)], line)

    def lines_of(self, path: Path) -> Iterator[str]:
        """Return the lines of one of the corpus's text files."""
        return read_lines(path, self.reading.encoding, self.reading.keys.encoding)

    def _refuse_ids(self, path: Path, rows: Rows) -> Rows:
        """Pass a table's rows through, and raise if their first cells are all numbers."""
        row = None
        for row in rows:
            yield row
            if not (self.reading.strict and _NUMBER.fullmatch(str(row[1][0]))):
                yield from rows
                return
        if row:
            raise InputError(
                f"{path}: its texts are all numbers, as ids are; choose another column with "
                f"data.columns{self.reading.keys.or_leniently('train on them')}"
            )

    def _files_of(self, part: tuple[Path, ...]) -> Sequence[Path]:
        """Return every file that is opened to read one part."""
        return part

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Yield the line number and the cells of each row of a table or a pair of line files."""
        if len(part) == 1:
            yield from read_table(part[0], self.columns, self.reading)
            return
        last: tuple[str, ...] = ()
        for line_number, cells in enumerate(zip_longest(*map(self.lines_of, part)), 1):
            if None in cells:
                ends_alike = len({bool(cell.strip()) for cell in last}) == 1
                if ends_alike and not "".join(filter(None, cells)).strip():
                    continue  # One file has more blank lines after the last text of both.
                first, second = (_describe_length(path, self.lines_of(path)) for path in part)
                raise InputError(f"{self.key}: {first} but {second}; they must pair line for line")
            last = cells
            yield line_number, cells


def in_blocks(rows: Iterable[Row], most_rows: int, characters: int) -> Iterator[list[Row]]:
    """Yield rows of text in lists that end at `most_rows`, or once they have `characters`."""
    block, size = [], 0
    for row in rows:
        block.append(row)
        size += sum(map(len, row.cells))
        if len(block) == most_rows or size >= characters:
            yield block
            block, size = [], 0
    if block:
        yield block


def read_options(data: CorpusSection) -> ReadOptions:
    """Return the options for reading files that a recipe's `data` section sets."""
    keys = Keys(lenient="data.strict=false")
    return ReadOptions(data.encoding, data.delimiter, data.quoted, data.format, keys, data.strict)


def encode_cells(tokenizer: Tokenizer, cells: list[str]) -> list[list[int]]:
    """Return the token ids of each cell. A cell of white space alone has no tokens."""
    return tokenizer.encode([cell if cell.strip() else "" for cell in cells])


def _describe_length(path: Path, lines: Iterator[str]) -> str:
    """Say how many lines a file has, and how many at its end are blank, for an error message."""
    line_count = 0
    trailing_blanks = 0
    for line in lines:
        line_count += 1
        trailing_blanks = 0 if line.strip() else trailing_blanks + 1
    description = f"{path} has {counted(line_count, 'line')}"
    if trailing_blanks:
        description += f" ({trailing_blanks:,} blank at the end)"
    return description


def _stems(pattern: str, paths: list[Path]) -> list[str]:
    """Return what a glob's wildcards matched in each path, less the start and end of all."""
    pieces = _WILDCARD.split(user_path(pattern).as_posix())
    regex = "".join("(.*)" if n % 2 else re.escape(x) for n, x in enumerate(pieces))
    matches = [re.fullmatch(regex, path.as_posix(), re.DOTALL) for path in paths]
    stems = ["/".join(match.groups()) if match else "" for match in matches]
    for _ in range(2):  # Each turn reverses the stems, so their ends are trimmed first.
        stems = [stem[::-1] for stem in stems]
        shared = len(os.path.commonprefix(stems))  # noqa: RUF071
        stems = [stem[shared:] for stem in stems]
    return stems


def expand_glob(key: str, pattern: str) -> list[Path]:
    """Return the files that a path or a glob names, in name order.

    Raises an error that names `key` if nothing matches, or if a match is empty or not a file.
    """
    path = user_path(pattern)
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
    return [GivenTable(path) if is_given(path) else path for path in paths]
