"""ELMo's files: sentences, one a line, and vocabularies."""

from dataclasses import dataclass
from pathlib import Path

from seqmill.data.corpus import Corpus
from seqmill.data.documents import Documents
from seqmill.data.tables.columns import Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.tasks.elmo.recipe import SentenceDataSection
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.text import read_lines

SPECIAL_TOKENS = ["<S>", "</S>", "<UNK>"]


@dataclass(frozen=True)
class Sentences(Documents):
    """A row is a sentence's targets in the forward direction: its words, and then an end."""

    @classmethod
    def of(cls, data: SentenceDataSection, split: str) -> Corpus:
        return cls(*data.corpus_fields(split), one_a_line=False, sentences=True)

    units, gap = Corpus.units, Corpus.gap  # It has no blank rows.

    @property
    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint, "sentences")

    def encode(self, tokenizer: Tokenizer, column: int, cells: list[str]) -> list[list[int]]:
        return [[*ids, WordTokenizer.eos] for ids in tokenizer.encode(cells)]

    def _read(self, part: tuple[Path, ...]) -> Rows:
        return ((number, cells) for number, cells in super()._read(part) if cells[0])


def read_vocabulary(path: Path, least_count: int) -> list[str]:
    """One token a line, the commonest first. The markers may stand anywhere, or be left out."""
    if least_count > 1:
        raise InputError(f"tokenizer.min_count: {path} has no counts to go by")
    lines: dict[str, int] = {}
    for number, line in enumerate(read_lines(path, option=None), 1):
        token = line.strip()
        if len(token.split()) > 1:
            raise InputError(f"{path}:{number}: expected one token, with no count or space")
        if token in lines:
            raise InputError(f"{path}:{number}: {token} is on line {lines[token]} already")
        if token not in ("", "!!!MAXTERMID", *SPECIAL_TOKENS):
            lines[token] = number
    if not lines:
        raise InputError(f"tokenizer.path: {path} lists no token")
    return list(lines)
