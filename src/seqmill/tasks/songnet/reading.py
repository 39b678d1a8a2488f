"""SongNet's files: poems, text to pre-train on, and vocabularies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

import regex

from seqmill.data.corpus import Corpus, Row, read_options
from seqmill.data.matching import Commonness, KeyedExample, text_key
from seqmill.data.seen.history import current_history
from seqmill.data.tables.any_kind import is_table, read_table
from seqmill.data.tables.columns import Rows
from seqmill.data.tables.given import place
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import Unit, join_text, sort_by_count, split_text
from seqmill.tasks.songnet.notation import NOTATIONS, Poem, parse_poem
from seqmill.tasks.songnet.recipe import PoemDataSection
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log
from seqmill.utils.scripts import lacks_word_spaces, main_script
from seqmill.utils.text import read_lines

SPECIAL_TOKENS = ["<bos>", "<eos>", "<unk>", "</s>"]
VERSE_END = SPECIAL_TOKENS.index("</s>")  # The id of the token that follows every verse.
_POEM_MARKUP = regex.compile("<s[12]>|</s>|<eos>")
_CLAUSE_ENDS = frozenset("，。！？；…,.!?;")
_LINES_TO_GUESS_UNIT = 200


@dataclass(frozen=True)
class Poems(Corpus):
    """A corpus whose every row is a poem: its verses, one on each line, and then its title."""

    text_column: str  # The column of a table that holds the poems.

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files, of which of them are tables, and of the text column."""
        tables = [is_table(path, self.reading) for (path,) in self.parts]
        return fingerprint(super().fingerprint, tables, self.text_column)

    @property
    def example_noun(self) -> str:
        """The word for one example in messages."""
        return "poem"

    @property
    def commonness(self) -> tuple[Commonness | None, Commonness | None]:
        """Neither of a poem's texts is ever too common to identify it."""
        return None, None

    def keyed_units(self) -> Iterator[tuple[list[Row], list[KeyedExample]]]:
        """Yield each poem with the key of its verses, since many poems share a title or a tune."""
        for row in self:
            key = text_key(row.cells[0])
            yield [row], [KeyedExample(row.line, key, key)]

    def default_unit(self) -> Unit:
        """Return `characters` if the first lines are in a script without spaces, else `words`."""
        lines = (line for _, line in self._numbered_lines(*self.parts[0]) if line.strip())
        texts = [regex.sub(r"</?\w+>", "", line) for line in islice(lines, _LINES_TO_GUESS_UNIT)]
        is_unspaced = main_script(texts) in ("Han", "Japanese") or lacks_word_spaces(texts)
        return "characters" if is_unspaced else "words"

    def encode(self, tokenizer: Tokenizer, column: int, cells: list[str]) -> list[list[int]]:
        """Tokenise poems, with a `VERSE_END` after each verse, or in column 1 their titles."""
        if column == 1:
            return tokenizer.encode(cells)
        poems = (tokenizer.encode(cell.split("\n")) for cell in cells)
        return [[token for verse in verses for token in (*verse, VERSE_END)] for verses in poems]

    def _numbered_lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Return a text file's lines, or the cells of a table's text column, with line numbers."""
        if not is_table(path, self.reading):
            return enumerate(self.lines_of(path), 1)
        rows = self._refuse_ids(path, read_table(path, {"text": self.text_column}, self.reading))
        return ((number, text) for number, (text,) in rows)

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Return the numbered poems of one table or text file."""
        (path,) = part
        if is_table(path, self.reading):
            return self._read_table(path)
        return self._read_text_file(path)

    def _read_table(self, path: Path) -> Rows:
        """Yield the poem in each cell, which may have blank lines between its stanzas."""
        for number, cell in self._numbered_lines(path):
            if cell.strip():
                poem = _parse_line(path, number, cell)
                yield number, ("\n".join(poem.verses), poem.title)

    def _read_text_file(self, path: Path) -> Rows:
        """Yield a poem for each line, or in the plain notation for each block between blank lines.

        The first poem decides the notation of the whole file.
        """
        first_number = 0
        notation = ""
        blocks = groupby(self._numbered_lines(path), lambda numbered: bool(numbered[1].strip()))
        for has_text, lines in blocks:
            if not has_text:
                continue
            plain_verses: dict[int, str] = {}  # The key is the line number.
            for number, line in lines:
                poem = _parse_line(path, number, line)
                if not notation:
                    first_number = number
                    notation = poem.notation
                if not _fits_notation(poem, notation):
                    raise InputError(
                        f"{path}:{number}: this is written as {NOTATIONS[poem.notation]}, but line "
                        f"{first_number} as {NOTATIONS[notation]}"
                    )
                if notation == "plain":
                    plain_verses[number] = poem.verses[0]
                else:
                    yield number, ("\n".join(poem.verses), poem.title)
            if plain_verses:
                yield min(plain_verses), ("\n".join(plain_verses.values()), "")


def _fits_notation(poem: Poem, notation: str) -> bool:
    """Return whether a poem may stand in a file that is written in `notation`."""
    # A poem of one verse has nothing to separate, and so looks plain.
    return poem.notation == notation or (poem.notation == "plain" and notation == "between")


def _parse_line(path: Path, number: int, line: str) -> Poem:
    """Parse a poem, or raise an `InputError` that names its file and line."""
    try:
        return parse_poem(line)
    except ValueError as error:
        raise InputError(f"{place(path, number)}: {error}") from None


@dataclass(frozen=True)
class Prose(Poems):
    """Any text, whose lines are cut into verses at punctuation, and into poems that fit."""

    unit: Unit
    max_length: int

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files, and of the unit and the length by which they are cut."""
        return fingerprint(super().fingerprint, self.unit, self.max_length)

    def keyed_units(self) -> Iterator[tuple[list[Row], list[KeyedExample]]]:
        """Yield each poem with the keys of its verses and of its line, however that was cut."""
        for (_, line), group in groupby(self, lambda row: (row.part, row.line)):
            rows = list(group)
            line_key = text_key("".join(row.cells[0] for row in rows))
            for row in rows:
                yield [row], [KeyedExample(line, text_key(row.cells[0]), line_key)]

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Yield the untitled poems that each line is cut into, with that line's number."""
        for number, line in self._numbered_lines(*part):
            markup = _POEM_MARKUP.search(line)
            if markup and not current_history().is_resuming:
                raise InputError(
                    f"{place(part[0], number)}: {markup[0]} is a poem's markup, which "
                    "data.kind=text would learn as text; remove it, or use data.kind=poems"
                )
            for verses in self._group_into_poems(line):
                yield number, ("\n".join(verses), "")

    def _group_into_poems(self, line: str) -> Iterator[list[str]]:
        """Yield a line's clauses as the verses of poems of at most `max_length` tokens."""
        verses: list[str] = []
        length = 1  # A poem has an EOS token, and a `VERSE_END` after each verse.
        for clause in self._split_into_clauses(line):
            if verses and length + len(clause) + 1 > self.max_length:
                yield verses
                verses = []
                length = 1
            verses.append(join_text(clause, self.unit))
            length += len(clause) + 1
        if verses:
            yield verses

    def _split_into_clauses(self, line: str) -> Iterator[list[str]]:
        """Yield the tokens of each clause, which ends after its punctuation or at the length limit.

        Spaces between characters are dropped, as SongNet's own corpus has one after each.
        """
        clause: list[str] = []
        has_ended = False
        for piece in filter(str.strip, split_text(line, self.unit)):
            is_full = len(clause) >= self.max_length - 2
            if clause and (is_full or (has_ended and not is_punctuation(piece))):
                yield clause
                clause = []
                has_ended = False
            clause.append(piece)
            has_ended = has_ended or piece[-1] in _CLAUSE_ENDS
        if clause:
            yield clause


def open_poems(data: PoemDataSection, split: str) -> Poems:
    """Return the files of `data.train` or `data.valid` as poems, whatever `data.kind` says."""
    columns = {"verses": "verses", "title": "title"}
    parts = data.text_files(split)
    reading = read_options(data)
    reading = reading._replace(keys=reading.keys._replace(encoding=f"data.{split}.encoding"))
    return Poems(f"data.{split}", parts, columns, reading, data.columns.text)


def open_corpus(unit: Unit, max_length: int, data: PoemDataSection, split: str) -> Poems:
    """Return a split as poems, or under `data.kind=text` as prose that is cut to `max_length`."""
    poems = open_poems(data, split)
    if data.kind == "poems":
        return poems
    return Prose(
        poems.key, poems.parts, poems.columns, poems.reading, poems.text_column, unit, max_length
    )


def is_punctuation(piece: str) -> bool:
    """Return whether a token has no letter or digit. A space counts as punctuation."""
    return not any(map(str.isalnum, piece))


def read_vocabulary(path: Path, min_count: int) -> list[str]:
    """Return the tokens of a file of tokens with their counts, commonest first.

    As in the original SongNet, a line with any other number of fields is skipped.
    """
    counts: dict[str, int] = {}
    skipped: list[str] = []
    for number, line in enumerate(read_lines(path, option=None), 1):
        fields = line.split()
        if len(fields) != 2:
            if fields:
                skipped.append(f"{path}:{number}")
            continue
        token, count = fields
        if not count.isdecimal():
            raise InputError(f"{path}:{number}: expected a token, a TAB and a count")
        if token not in SPECIAL_TOKENS:
            counts[token] = counts.get(token, 0) + int(count)
    if not counts:
        raise InputError(f"tokenizer.path: {path} has no line of a token, a TAB and a count")
    if skipped:
        lines = counted(len(skipped), "line")
        examples = first_few(skipped[:3], len(skipped))
        log.warning(f"{lines} without a token and a count, passed over: {examples}")
    return [token for token, count in sort_by_count(counts).items() if count >= min_count]
