"""Corpora of which the files hold one side, and a teacher has written the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from seqmill.data.corpus import Corpus, Row, expand_glob, in_blocks, read_options
from seqmill.data.matching import Commonness
from seqmill.data.tables.any_kind import kind_of, read_table
from seqmill.data.tables.columns import Column, Rows
from seqmill.recipe.data import CorpusSection, ListedCorpus
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint

# A block is what one process translates at a time, and what a kill can lose. The cache knows it by
# its texts, so other limits would have every corpus translated again.
_BLOCK_LINES = 1024
_BLOCK_CHARACTERS = 2**18


class Translation(NamedTuple):
    """What a teacher made of one text."""

    text: str
    fault: str = ""  # Why the pair cannot be used, as a phrase that follows "3 lines".


@dataclass(frozen=True)
class OneSide(Corpus):
    """The texts of one side, from line files or from one column of tables, without blank ones."""

    @classmethod
    def of(cls, key: str, listed: ListedCorpus, data: CorpusSection) -> Self:
        """Find the files of the corpus listed at `key`, whose own `data.*` keys are `data`."""
        (side,) = listed.sides
        reading = read_options(data)
        reading = reading._replace(keys=reading.keys._replace(encoding=f"{key}.encoding"))
        if listed.path:
            assert listed.columns is not None
            paths, column = expand_glob(key, listed.path), listed.columns[side]
        else:
            paths, column = expand_glob(f"{key}.{side}", getattr(listed, side)), ""
            reading = reading._replace(format=None)
            tables = [path for path in paths if kind_of(path, reading) not in (None, "text")]
            if tables and reading.strict:
                raise InputError(
                    f"{key}.{side} takes one text a line, and {tables[0]} is a table; give it as "
                    f"{key}.path, with its column as {key}.columns.{side}"
                )
        return cls(key, [(path,) for path in paths], {side: column}, reading)

    @property
    def side(self) -> str:
        """The side that these texts are, `source` or `target`."""
        return next(iter(self.columns))

    def blocks(self) -> Iterator[list[Row]]:
        """Yield the rows in blocks, whose bounds depend on nothing but the texts."""
        return in_blocks(self, _BLOCK_LINES, _BLOCK_CHARACTERS)

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Return the texts of one file. Each of a target's several references is one."""
        if name := self.columns[self.side]:
            is_target = self.side == "target"
            column = Column((str(name),), many=is_target)
            rows = read_table(part[0], {self.side: column}, self.reading)
            texts = ((line, x) for line, (cell,) in rows for x in (cell if is_target else [cell]))
        else:
            texts = (numbered for numbered in enumerate(self.lines_of(part[0]), 1))
        return ((line, (text,)) for line, text in texts if text.strip())


def texts_of(rows: list[Row]) -> list[str]:
    """Return the text of each row of a `OneSide`."""
    return [row.cells[0] for row in rows]


@dataclass(frozen=True)
class TranslatedCorpus(Corpus):
    """The pairs of some texts and their translations, less those whose translation has a fault."""

    given: OneSide
    translations_of: Callable[[list[str]], list[Translation]]  # This takes a block's texts.
    digest: str  # A hash of all the translations.

    @classmethod
    def of(
        cls,
        given: OneSide,
        translations_of: Callable[[list[str]], list[Translation]],
        digest: str,
        notes: tuple[str, ...] = (),
    ) -> Self:
        """Return the pairs, each at the file and line of its given text."""
        columns = {side: side for side in ("source", "target")}
        return cls(
            "data.train", given.parts, columns, given.reading, given, translations_of, digest,
            notes=notes,
        )  # fmt: skip

    @property
    def fingerprint(self) -> str:
        """A hash of the files, of which side they are, of the translations and of the prefix."""
        return fingerprint(self.given.fingerprint, self.given.side, self.digest, self.prefix)

    @property
    def commonness(self) -> tuple[Commonness | None, Commonness | None]:
        """The usual rule for the teacher's side, and none for the given one.

        A given text that a teacher has translated in several ways is still one example.
        """
        of_source, of_target = super().commonness
        return (None, of_target) if self.given.side == "source" else (of_source, None)

    def __iter__(self) -> Iterator[Row]:
        order = 1 if self.given.side == "source" else -1
        for rows in self.given.blocks():
            for row, written in zip(rows, self.translations_of(texts_of(rows)), strict=True):
                if not written.fault:
                    source, target = (row.cells[0], written.text)[::order]
                    yield row._replace(cells=(self.prefix + source, target))
