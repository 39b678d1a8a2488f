"""fairseq's dictionaries as a tokenizer, with or without a SentencePiece model in front."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from seqmill.data.tokenizers.base import (
    SPECIAL_TOKENS,
    Pieces,
    SentencePieceTokenizer,
    Tokenizer,
    read_tokenizer,
)
from seqmill.utils.errors import InputError
from seqmill.utils.text import read_lines

SOURCE_FILE, TARGET_FILE = "dict.source.txt", "dict.target.txt"
_OVERWRITE = " #fairseq:overwrite"


def read_symbols(path: Path) -> list[str]:
    """A dictionary's symbols by id, the four markers included."""
    lines = [line.rstrip() for line in read_lines(path, option=None)]
    while lines and not lines[-1]:
        lines.pop()
    symbols, seen = [*SPECIAL_TOKENS], set(SPECIAL_TOKENS)
    for number, line in enumerate(lines, 1):
        symbol, space, count = line.removesuffix(_OVERWRITE).rpartition(" ")
        if not space or not count.removeprefix("-").isdecimal():
            raise InputError(f"{path}:{number}: expected a symbol, a space and a count")
        if symbol in seen and not line.endswith(_OVERWRITE):
            raise InputError(
                f"{path}:{number}: {symbol} is listed already; to give it this later id, as "
                f"fairseq would, end the line with{_OVERWRITE}"
            )
        symbols.append(symbol)
        seen.add(symbol)
    return symbols


class Dictionary(Tokenizer):
    """Without a segmenter, text must be in tokens already, separated by white space."""

    eos, unk = SPECIAL_TOKENS.index("</s>"), SPECIAL_TOKENS.index("<unk>")
    special_ids = frozenset(
        {SPECIAL_TOKENS.index("<pad>"), eos}
    )  # fairseq lets a search choose <s>.

    def __init__(
        self,
        symbols: list[str],
        segmenter: SentencePieceTokenizer | None,
        source: "Dictionary | None" = None,
    ) -> None:
        self.symbols, self.segmenter, self._source = symbols, segmenter, source or self
        self.size, self.takes_tokens = len(symbols), segmenter is None
        self._typed = {
            symbol: index for symbol, index in self._ids.items() if index >= len(SPECIAL_TOKENS)
        }

    @classmethod
    def open(cls, source: Path, target: Path, spm: Path | None) -> Self:
        segmenter = spm and read_tokenizer(spm)
        if not isinstance(segmenter, SentencePieceTokenizer | None):
            raise InputError(f"{spm} is not a SentencePiece model, as a fairseq dictionary needs")
        theirs, ours = read_symbols(source), read_symbols(target)
        return cls(ours, segmenter, None if theirs == ours else cls(theirs, segmenter))

    @property
    def source(self) -> "Dictionary":
        return self._source

    @property
    def files(self) -> dict[str, bytes]:
        dictionaries = {SOURCE_FILE: self._source._written(), TARGET_FILE: self._written()}
        return dictionaries | (self.segmenter.files if self.segmenter else {})

    def adding(self, tokens: Sequence[str], tags: Sequence[str]) -> Tokenizer:
        raise InputError(
            "tokenizer.add_tokens and tokenizer.add_tags cannot extend a fairseq dictionary; "
            "export the model to transformers, and start from that"
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        tables = (self._ids if isinstance(text, Pieces) else self._typed for text in texts)
        return [
            [table.get(piece, self.unk) for piece in self.split(text)]
            for text, table in zip(texts, tables, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.join(self.pieces([index for index in ids if index >= self.unk]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.symbols[index] for index in ids]

    def split(self, text: str) -> list[str]:
        if isinstance(text, Pieces):
            return text.split(" ") if text else []
        return self.segmenter.split(text) if self.segmenter else text.split()

    def join(self, pieces: Sequence[str]) -> str:
        return self.segmenter.join(pieces) if self.segmenter else " ".join(pieces)

    def _written(self) -> bytes:
        """The counts are not kept, since nothing uses them."""
        lines, seen = [], set(SPECIAL_TOKENS)
        for symbol in self.symbols[len(SPECIAL_TOKENS) :]:
            lines.append(f"{symbol} 1{_OVERWRITE * (symbol in seen)}\n")
            seen.add(symbol)
        return "".join(lines).encode()
