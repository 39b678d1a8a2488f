"""ELMo's files: sentences, one on each line, and vocabularies."""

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
_END_OF_LIST = "!!!MAXTERMID"  # bilm-tf skips this line of a vocabulary file too.


@dataclass(frozen=True)
class Sentences(Documents):
    """A corpus whose every row is a sentence, which is tokenised with an EOS token after it."""

    # Unlike `Documents`, this has no blank rows between its documents.
    units = Corpus.units
    gap = Corpus.gap

    @classmethod
    def of(cls, data: SentenceDataSection, split: str) -> Corpus:
        """Return the sentences of `data.train` or `data.valid`."""
        return cls(*data.corpus_fields(split), one_per_line=False, sentences=True)

    @property
    def fingerprint(self) -> str:
        """A hash of the files, marked so that their store differs from one without EOS tokens."""
        return fingerprint(super().fingerprint, "sentences")

    def encode(self, tokenizer: Tokenizer, column: int, cells: list[str]) -> list[list[int]]:
        """Return each sentence's word ids, followed by the EOS token."""
        return [[*ids, WordTokenizer.eos] for ids in tokenizer.encode(cells)]

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Return a part's numbered rows, skipping the empty ones."""
        return ((number, cells) for number, cells in super()._read(part) if cells[0])


def read_vocabulary(path: Path, min_count: int) -> list[str]:
    """Return the words of a file that has one on each line, commonest first.

    The special tokens may stand anywhere in it, or be left out.
    """
    if min_count > 1:
        raise InputError(f"tokenizer.min_count: {path} has no counts to go by")
    line_of: dict[str, int] = {}
    for number, line in enumerate(read_lines(path, option=None), 1):
        token = line.strip()
        if len(token.split()) > 1:
            raise InputError(f"{path}:{number}: expected one token, with no count or space")
        if token in line_of:
            raise InputError(f"{path}:{number}: {token} is on line {line_of[token]} already")
        if token not in ("", _END_OF_LIST, *SPECIAL_TOKENS):
            line_of[token] = number
    if not line_of:
        raise InputError(f"tokenizer.path: {path} lists no token")
    return list(line_of)
