"""Marian's and M2M100's tokenizers: SentencePiece splits text, and a table numbers the pieces."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.editing import SPACED_MARKS
from seqmill.data.tokenizers.hf_files import hf_tokenizer_settings, named_special_token
from seqmill.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require

VOCAB_FILE = "vocab.json"
_TARGET_VOCAB_FILE = "target_vocab.json"  # Marian has this if its vocabularies are separate.
_ADDED_TOKENS_FILE = "added_tokens.json"
_MARIAN_SOURCE_SPM = "source.spm"
_MARIAN_TARGET_SPM = "target.spm"
_M2M100_SPM = "sentencepiece.bpe.model"
# These are all the vocabulary files that either kind of tokenizer may have.
FILES = (VOCAB_FILE, _TARGET_VOCAB_FILE, _MARIAN_SOURCE_SPM, _MARIAN_TARGET_SPM, _M2M100_SPM)
_SPECIAL_TOKEN = re.compile(r"<s>|</s>|<pad>|>>.+<<")  # Marian's language tags look like >>de<<.


class PieceTable(Tokenizer):
    """A Marian or M2M100 tokenizer, read from transformers' files, which it keeps unchanged."""

    def __init__(self, files: Mapping[str, bytes], is_target: bool = True) -> None:
        """Build one side's tokenizer from file contents. Only Marian's two sides differ."""
        self.hf_tokenizer_files = files
        self._is_marian = _MARIAN_SOURCE_SPM in files
        if self._is_marian:
            spm_file = _MARIAN_TARGET_SPM if is_target else _MARIAN_SOURCE_SPM
        else:
            spm_file = _M2M100_SPM
        self._segmenter = SentencePieceTokenizer(files[spm_file])
        settings = hf_tokenizer_settings(files)
        vocab_file = VOCAB_FILE
        if is_target and settings.get("separate_vocabs"):
            vocab_file = _TARGET_VOCAB_FILE
        vocab: dict[str, int] = json.loads(files[vocab_file])
        special_tokens = set(filter(_SPECIAL_TOKEN.fullmatch, vocab))
        added_texts = _added_texts(files, settings, self._is_marian)
        added = _added_tokens(files, settings)
        if self._is_marian:
            added = {piece: index for piece, index in added.items() if piece not in vocab}
        else:
            added = dict(zip(_m2m100_language_tags(settings), count(len(vocab)))) | added
        special_tokens |= added.keys() - added_texts
        vocab |= added
        choices = "|".join(map(re.escape, sorted(added_texts, key=len, reverse=True)))
        self._added_text = re.compile(f"({choices})") if choices else None
        self._spaced_marks = SPACED_MARKS if settings.get("clean_up_tokenization_spaces") else ()
        self._symbols = {index: piece for piece, index in vocab.items()}
        self.size = max(self._symbols) + 1
        self.eos = vocab[named_special_token(files, "eos") or "</s>"]
        self.unk = vocab[named_special_token(files, "unk") or "<unk>"]
        special_ids = {self.eos, *(vocab[piece] for piece in special_tokens)}
        self.special_ids = frozenset(special_ids - {self.unk})
        self._text_ids = {
            piece: index for piece, index in vocab.items() if index not in self.special_ids
        }
        self._source = PieceTable(files, is_target=False) if is_target and self._is_marian else self

    @property
    def source(self) -> Tokenizer:
        """The tokenizer of a pair's source side, which may have a vocabulary of its own."""
        return self._source

    @property
    def files(self) -> dict[str, bytes]:
        """A copy of transformers' tokenizer files, by file name."""
        return dict(self.hf_tokenizer_files)

    def with_added_tokens(self, tokens: Sequence[str], tags: Sequence[str]) -> "PieceTable":
        """Return a copy whose files list these tokens and tags, or raise if they cannot."""
        files = self.files
        if self._is_marian and not hf_tokenizer_settings(files).get("separate_vocabs"):
            for tag in tags:
                if not re.fullmatch(">>.+<<", tag):
                    raise InputError(f"tokenizer.add_tags: Marian writes {tag} as >>{tag}<<")
            for spm_file in (_MARIAN_SOURCE_SPM, _MARIAN_TARGET_SPM):
                segmenter = SentencePieceTokenizer(files[spm_file])
                new_tokens = [token for token in tokens if segmenter.id_of(token) is None]
                files[spm_file] = segmenter.with_added_tokens(new_tokens, ()).content
            vocab_file = VOCAB_FILE
            new_pieces = [token.replace(" ", "▁") for token in tokens] + list(tags)
        elif self._is_marian or tokens:
            raise InputError("this model's tokenizer has no room for tokenizer.add_tokens")
        else:
            vocab_file = _ADDED_TOKENS_FILE
            new_pieces = list(tags)
        vocab = json.loads(files.get(vocab_file, b"{}"))
        vocab |= {piece: index for index, piece in enumerate(new_pieces, self.size)}
        return PieceTable(files | {vocab_file: json.dumps(vocab).encode()})

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Segment each text, and look its pieces up in the model's vocabulary."""
        assert self.unk is not None
        return [
            [self._text_ids.get(piece, self.unk) for piece in self.split(text)] for text in texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without special tokens."""
        return self.join(self.pieces([index for index in ids if index not in self.special_ids]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each id's piece, or `<unusedN>` for an id that has none."""
        return [self._symbols.get(index, f"<unused{index}>") for index in ids]

    def split(self, text: str) -> list[str]:
        """Split a text at any added tokens, and what lies between them with the segmenter."""
        if self._added_text is None:
            return self._segmenter.split(text)
        pieces: list[str] = []
        for place, part in enumerate(self._added_text.split(text)):
            pieces += [part] if place % 2 else self._segmenter.split(part)
        return pieces

    def join(self, pieces: Sequence[str]) -> str:
        """Join pieces into text with the segmenter, and tidy its spaces as transformers does."""
        # The table holds both languages' pieces, of which a segmenter knows only its own.
        text = self._segmenter.join(pieces).strip()
        for mark in self._spaced_marks:
            text = text.replace(mark, mark.strip())
        return text


def _added_tokens(files: Mapping[str, bytes], settings: dict[str, Any]) -> dict[str, int]:
    """Return the id of each token that transformers' files list beside the table."""
    added = json.loads(files.get(_ADDED_TOKENS_FILE, b"{}"))
    for index, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = int(index)
    return added


def _added_texts(files: Mapping[str, bytes], settings: dict[str, Any], is_marian: bool) -> set[str]:
    """Return the added tokens that stand for text. M2M100's are tags unless marked otherwise."""
    is_special = dict.fromkeys(_added_tokens(files, settings), not is_marian)
    for token in settings.get("added_tokens_decoder", {}).values():
        is_special[token["content"]] = token.get("special", False)
    return {
        name
        for name, special in is_special.items()
        if not special and not _SPECIAL_TOKEN.fullmatch(name) and name != "<unk>"
    }


def _m2m100_language_tags(settings: dict[str, Any]) -> list[str]:
    """Return M2M100's language tags in id order, asking transformers if the files list none."""
    listed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    if tags := [tag for tag in listed if re.fullmatch(r"__.+__", str(tag))]:
        return tags
    m2m100 = require(
        "transformers.models.m2m_100.tokenization_m2m_100", "this tokenizer", "transformers"
    )
    codes = m2m100.FAIRSEQ_LANGUAGE_CODES[settings.get("language_codes", "m2m100")]
    return [f"__{code}__" for code in codes]
