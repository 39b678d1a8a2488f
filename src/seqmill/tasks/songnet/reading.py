"""SongNet's files: poems, text to pre-train on, and vocabularies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Self

import regex

from seqmill.data.corpus import Corpus, reading_of
from seqmill.data.tables.any_kind import is_table, read_table
from seqmill.data.tables.columns import Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import Unit, by_count, cut_text, join_text
from seqmill.tasks.songnet.notation import NOTATIONS, Poem, parse_poem
from seqmill.tasks.songnet.recipe import PoemDataSection
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log
from seqmill.utils.text import read_lines

SPECIAL_TOKENS = ["<bos>", "<eos>", "<unk>", "</s>"]
VERSE_END = SPECIAL_TOKENS.index("</s>")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_CLAUSE_ENDS = frozenset("，。！？；…,.!?;")
_SAMPLE_LINES = 200


@dataclass(frozen=True)
class Poems(Corpus):
    """A row is a poem's verses, one a line, and its title."""

    text_column: str

    @classmethod
    def of(cls, data: PoemDataSection, split: str, **more: object) -> Self:
        columns, parts = {"verses": "verses", "title": "title"}, data.text_files(split)
        return cls(f"data.{split}", parts, columns, reading_of(data), data.columns.text, **more)  # type: ignore[arg-type]

    @cached_property
    def fingerprint(self) -> str:
        tables = [is_table(path, self.reading.encoding) for (path,) in self.parts]
        return fingerprint(super().fingerprint, tables, self.text_column)

    def usual_unit(self) -> Unit:
        """Characters, if the first lines are mostly Chinese or Japanese."""
        lines = islice(filter(lambda x: x[1].strip(), self._lines(*self.parts[0])), _SAMPLE_LINES)
        text = regex.sub(r"</?\w+>|\P{L}", "", "".join(line for _, line in lines))
        return "characters" if 2 * len(_UNSPACED.findall(text)) > len(text) else "words"

    def encode(self, tokenizer: Tokenizer, column: int, cells: list[str]) -> list[list[int]]:
        if column:
            return tokenizer.encode(cells)
        each = (tokenizer.encode(cell.split("\n")) for cell in cells)
        return [[token for verse in verses for token in (*verse, VERSE_END)] for verses in each]

    def _lines(self, path: Path) -> Iterator[tuple[int, str]]:
        if not is_table(path, self.reading.encoding):
            return enumerate(read_lines(path, self.reading.encoding), 1)
        rows = read_table(path, {"text": self.text_column}, self.reading)
        return ((number, text) for number, (text,) in rows)

    def _read(self, part: tuple[Path, ...]) -> Rows:
        (path,), first = part, None
        table = is_table(path, self.reading.encoding)
        for has_text, lines in groupby(self._lines(path), lambda item: bool(item[1].strip())):
            held: list[tuple[int, str]] = []
            for number, line in lines if has_text else ():
                poem = _parsed(path, number, line, table)
                first = first or (number, poem.notation)
                if not table and not _alike(poem.notation, first[1]):
                    raise InputError(
                        f"{path}:{number}: this is written as {NOTATIONS[poem.notation]}, but line "
                        f"{first[0]} as {NOTATIONS[first[1]]}"
                    )
                if table or first[1] != "plain":
                    yield number, ("\n".join(poem.verses), poem.title)
                else:
                    held.append((number, poem.verses[0]))
            if held:
                yield held[0][0], ("\n".join(verse for _, verse in held), "")


def _alike(notation: str, first: str) -> bool:
    return notation == first or (notation, first) == ("plain", "between")  # A poem of one verse.


def _parsed(path: Path, number: int, line: str, stanzas: bool) -> Poem:
    try:
        return parse_poem(regex.sub(r"\n\s*\n", "\n", line) if stanzas else line)
    except ValueError as error:
        raise InputError(f"{path}:{number}: {error}") from None


@dataclass(frozen=True)
class Prose(Poems):
    """Each line is cut into verses after its punctuation, and into as many poems as it needs."""

    unit: Unit
    max_length: int

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint, self.unit, self.max_length)

    def _read(self, part: tuple[Path, ...]) -> Rows:
        for number, line in self._lines(*part):
            if number == 1 and regex.search("<s2>|</s>|<eos>", line):
                log.warning(f"{part[0]}:1 has a poem's markers, which data.kind=text takes as text")
            verses, size = list[str](), 1
            for clause in self._clauses(line):
                if verses and size + len(clause) + 1 > self.max_length:
                    yield number, ("\n".join(verses), "")
                    verses, size = [], 1
                verses.append(join_text(clause, self.unit))
                size += len(clause) + 1
            if verses:
                yield number, ("\n".join(verses), "")

    def _clauses(self, line: str) -> Iterator[list[str]]:
        """Spaces between characters are dropped, as SongNet's own corpus has one after each."""
        clause, closed = list[str](), False
        for piece in filter(str.strip, cut_text(line, self.unit)):
            if clause and (len(clause) >= self.max_length - 2 or (closed and not is_mark(piece))):
                yield clause
                clause, closed = [], False
            clause.append(piece)
            closed = closed or piece[-1] in _CLAUSE_ENDS
        if clause:
            yield clause


def is_mark(piece: str) -> bool:
    """Whether it is punctuation or a space."""
    return not any(map(str.isalnum, piece))


def read_vocabulary(path: Path, least_count: int) -> list[str]:
    """Lines of a token and its count. As in SongNet, one with other fields is passed over."""
    counts, odd = dict[str, int](), []
    for number, line in enumerate(read_lines(path, option=None), 1):
        if len(fields := line.split()) != 2:
            odd += [f"{path}:{number}"] * bool(fields)
        elif not fields[1].isdecimal():
            raise InputError(f"{path}:{number}: expected a token, a TAB and a count")
        elif fields[0] not in SPECIAL_TOKENS:
            counts[fields[0]] = counts.get(fields[0], 0) + int(fields[1])
    if not counts:
        raise InputError(f"tokenizer.path: {path} has no line of a token, a TAB and a count")
    if odd:
        some = first_few(odd[:3], len(odd))
        log.warning(f"{counted(len(odd), 'line')} without a token and a count, passed over: {some}")
    return [token for token, count in by_count(counts).items() if count >= least_count]
