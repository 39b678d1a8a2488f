"""Marian's and M2M100's tokenizers: SentencePiece cuts the text, and a table numbers the pieces."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from seqmill.data.tokenizers.base import (
    SentencePieceTokenizer,
    Tokenizer,
    hf_tokenizer_settings,
    named_special_token,
)
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require

TABLE, MARIAN, M2M100 = "vocab.json", ("source.spm", "target.spm"), "sentencepiece.bpe.model"
_TARGET_TABLE, _ADDED = "target_vocab.json", "added_tokens.json"
FILES = (TABLE, _TARGET_TABLE, *MARIAN, M2M100)


class PieceTable(Tokenizer):
    """Made from transformers' own files, which it keeps as they are."""

    def __init__(self, files: Mapping[str, bytes], side: int = 1) -> None:
        self.hf_tokenizer_files, self._marian = files, MARIAN[0] in files
        self._segmenter = SentencePieceTokenizer(files[MARIAN[side] if self._marian else M2M100])
        settings = hf_tokenizer_settings(files)
        own = side and settings.get("separate_vocabs")
        table: dict[str, int] = json.loads(files[_TARGET_TABLE if own else TABLE])
        marks = {piece for piece in table if re.fullmatch(r"<s>|</s>|<pad>|>>.+<<", piece)}
        if not self._marian:
            added = {tag: n for n, tag in enumerate(_languages(settings), len(table))}
            listed = settings.get("added_tokens_decoder", {})
            added |= json.loads(files.get(_ADDED, b"{}"))
            added |= {token["content"]: int(index) for index, token in listed.items()}
            marks |= added.keys()
            table |= added
        self._symbols = {index: piece for piece, index in table.items()}
        self.size = max(self._symbols) + 1
        self.eos = table[named_special_token(files, "eos") or "</s>"]
        self.unk = table[named_special_token(files, "unk") or "<unk>"]
        self.special_ids = frozenset({self.eos, *(table[piece] for piece in marks)} - {self.unk})
        self._typed = {piece: n for piece, n in table.items() if n not in self.special_ids}
        self._source = PieceTable(files, 0) if side and self._marian else self

    @property
    def source(self) -> Tokenizer:
        return self._source

    @property
    def files(self) -> dict[str, bytes]:
        return dict(self.hf_tokenizer_files)

    def adding(self, tokens: Sequence[str], tags: Sequence[str]) -> "PieceTable":
        files = self.files
        if self._marian and not hf_tokenizer_settings(files).get("separate_vocabs"):
            if wrong := [tag for tag in tags if not re.fullmatch(">>.+<<", tag)]:
                raise InputError(f"tokenizer.add_tags: Marian writes {wrong[0]} as >>{wrong[0]}<<")
            for name in MARIAN:
                segmenter = SentencePieceTokenizer(files[name])
                new = [token for token in tokens if segmenter.id_of(token) is None]
                files[name] = segmenter.adding(new, ()).content
            name, pieces = TABLE, [*(token.replace(" ", "▁") for token in tokens), *tags]
        elif self._marian or tokens:
            raise InputError("this model's tokenizer has no room for tokenizer.add_tokens")
        else:
            name, pieces = _ADDED, list(tags)
        table = json.loads(files.get(name, b"{}")) | {x: n for n, x in enumerate(pieces, self.size)}
        return PieceTable(files | {name: json.dumps(table).encode()})

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        assert self.unk is not None
        return [[self._typed.get(x, self.unk) for x in self.split(text)] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.join(self.pieces([index for index in ids if index not in self.special_ids]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._symbols.get(index, f"<unused{index}>") for index in ids]

    def split(self, text: str) -> list[str]:
        return self._segmenter.split(text)

    def join(self, pieces: Sequence[str]) -> str:
        # The table holds both languages' pieces, of which a segmenter knows only its own.
        return self._segmenter.join(pieces).removeprefix(" ")


def _languages(settings: dict[str, Any]) -> list[str]:
    """M2M100's tags, which follow its table. Some files leave the list to transformers."""
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    if tags := [tag for tag in listed if re.fullmatch(r"__.+__", str(tag))]:
        return tags
    name = "transformers.models.m2m_100.tokenization_m2m_100"
    codes = require(name, "this tokenizer", "transformers").FAIRSEQ_LANGUAGE_CODES
    return [f"__{code}__" for code in codes[settings.get("language_codes", "m2m100")]]
