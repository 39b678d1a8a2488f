"""fairseq's dictionaries as a tokenizer, with or without a SentencePiece model in front."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from seqmill.data.tokenizers.base import SPECIAL_TOKENS, Pieces, Tokenizer
from seqmill.data.tokenizers.reading import read_tokenizer
from seqmill.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.text import read_lines

SOURCE_FILE = "dict.source.txt"
TARGET_FILE = "dict.target.txt"
_OVERWRITE_FLAG = " #fairseq:overwrite"  # fairseq requires this after a repeated symbol.


def read_symbols(path: Path) -> list[str]:
    """Return a fairseq dictionary's symbols in id order, beginning with the four special tokens."""
    lines = [line.rstrip() for line in read_lines(path, option=None)]
    while lines and not lines[-1]:
        lines.pop()
    symbols = list(SPECIAL_TOKENS)
    seen = set(SPECIAL_TOKENS)
    for line_number, line in enumerate(lines, 1):
        symbol, space, count = line.removesuffix(_OVERWRITE_FLAG).rpartition(" ")
        if not space or not count.removeprefix("-").isdecimal():
            raise InputError(f"{path}:{line_number}: expected a symbol, a space and a count")
        if symbol in seen and not line.endswith(_OVERWRITE_FLAG):
            raise InputError(
                f"{path}:{line_number}: {symbol} is listed already; to give it this later id, as "
                f"fairseq would, end the line with{_OVERWRITE_FLAG}"
            )
        symbols.append(symbol)
        seen.add(symbol)
    return symbols


class Dictionary(Tokenizer):
    """A fairseq dictionary, with an optional SentencePiece segmenter to split raw text.

    Without a segmenter, text must already be tokenised, with white space between the tokens.
    """

    eos = SPECIAL_TOKENS.index("</s>")
    unk = SPECIAL_TOKENS.index("<unk>")
    # <s> is left out because fairseq lets a search generate it.
    special_ids = frozenset({SPECIAL_TOKENS.index("<pad>"), eos})

    def __init__(
        self,
        symbols: list[str],
        segmenter: SentencePieceTokenizer | None,
        source: "Dictionary | None" = None,
    ) -> None:
        """Take the symbols in id order, and the source side's dictionary if that differs."""
        self.symbols = symbols
        self.segmenter = segmenter
        self._source = source or self
        self.size = len(symbols)
        self.is_pretokenized = segmenter is None
        self._text_ids = {
            symbol: index
            for symbol, index in self._piece_ids.items()
            if index >= len(SPECIAL_TOKENS)
        }

    @classmethod
    def open(cls, source: Path, target: Path, spm: Path | None) -> Self:
        """Read the dictionary files of both sides, and the SentencePiece model `spm` if given."""
        segmenter = None if spm is None else read_tokenizer(spm)
        if not isinstance(segmenter, SentencePieceTokenizer | None):
            raise InputError(f"{spm} is not a SentencePiece model, as a fairseq dictionary needs")
        source_symbols = read_symbols(source)
        target_symbols = read_symbols(target)
        if source_symbols == target_symbols:
            return cls(target_symbols, segmenter)
        return cls(target_symbols, segmenter, source=cls(source_symbols, segmenter))

    @property
    def source(self) -> "Dictionary":
        """The tokenizer of a pair's source side, which may have a vocabulary of its own."""
        return self._source

    @property
    def files(self) -> dict[str, bytes]:
        """The source and target dictionaries and any segmenter's model, by file name."""
        files = {SOURCE_FILE: self._source._serialise(), TARGET_FILE: self._serialise()}
        if self.segmenter:
            files |= self.segmenter.files
        return files

    def with_added_tokens(self, tokens: Sequence[str], tags: Sequence[str]) -> Tokenizer:
        """Raise, since a fairseq dictionary cannot be extended."""
        raise InputError(
            "tokenizer.add_tokens and tokenizer.add_tags cannot extend a fairseq dictionary; "
            "export the model to transformers, and start from that"
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the dictionary ids of each text, which may be raw or already in `Pieces`."""
        encoded = []
        for text in texts:
            # Binarised data may hold special tokens, but typed text never does.
            piece_ids = self._piece_ids if isinstance(text, Pieces) else self._text_ids
            encoded.append([piece_ids.get(piece, self.unk) for piece in self.split(text)])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without BOS, padding and EOS tokens."""
        # The ids below `unk` are <s>, <pad> and </s>.
        return self.join(self.pieces([index for index in ids if index >= self.unk]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the dictionary's symbol for each id."""
        return [self.symbols[index] for index in ids]

    def split(self, text: str) -> list[str]:
        """Split raw text with the segmenter if there is one, and any other text at spaces."""
        if isinstance(text, Pieces):
            return text.split(" ") if text else []
        return self.segmenter.split(text) if self.segmenter else text.split()

    def join(self, pieces: Sequence[str]) -> str:
        """Join pieces with the segmenter, or with spaces if there is none."""
        return self.segmenter.join(pieces) if self.segmenter else " ".join(pieces)

    def _serialise(self) -> bytes:
        """Return the dictionary in fairseq's format. Every count is 1, since nothing uses them."""
        lines = []
        seen = set(SPECIAL_TOKENS)
        for symbol in self.symbols[len(SPECIAL_TOKENS) :]:
            flag = _OVERWRITE_FLAG if symbol in seen else ""
            lines.append(f"{symbol} 1{flag}\n")
            seen.add(symbol)
        return "".join(lines).encode()
