"""The tokenizer interface, with implementations for `tokenizer.json` and SentencePiece models.

Text is only ever text: `</s>` typed in a sentence never becomes the EOS token.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8, getincrementaldecoder
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import models

from seqmill.data.tokenizers.editing import Description, added_token, ready_for_tokens, steps_of
from seqmill.data.tokenizers.long_texts import WINDOW, encode_in_windows
from seqmill.data.tokenizers.spelling import Spelling
from seqmill.utils.errors import InputError

# These are in fairseq's order, which M2M100 shares.
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
TOKENIZER_CONFIG = "tokenizer_config.json"
# These are the files that transformers may keep beside a tokenizer's vocabulary.
HF_TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# The usual names of the EOS token, in order of preference.
_EOS_NAMES = ["</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[SEP]"]
_BYTE_PIECE = re.compile(r"<0x([89A-F][0-9A-F])>")  # SentencePiece's token for part of a character.
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = dict(enumerate(sorted(set(range(0x100)) - set(_PRINTABLE_BYTES)), 0x100))


class Pieces(str):
    """Text that is already tokenised: a fairseq dictionary's symbols, separated by spaces."""


class Tokenizer(ABC):
    """A mapping between text and token ids. A piece is a token's spelling in the vocabulary."""

    size: int  # The vocabulary size, which is one more than the largest id.
    eos: int  # The EOS token ends every sequence, and starts the decoder.
    unk: int | None  # The unknown token's id, or None if any text can be encoded.
    special_ids: frozenset[int]  # The ids that stand for no text, which excludes `unk`.
    # The files that transformers keeps beside the vocabulary, to be handed back in an export.
    hf_tokenizer_files: Mapping[str, bytes] = {}
    is_pretokenized = False  # Whether its input must already be tokenised by another program.

    @property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The contents of the tokenizer's files in a model folder, by file name."""

    @property
    def source(self) -> "Tokenizer":
        """The tokenizer of a pair's source side, which may have a vocabulary of its own."""
        return self

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without EOS or any other special token."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that token ids stand for."""

    @abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each id's spelling in the vocabulary."""

    @abstractmethod
    def split(self, text: str) -> list[str]:
        """Split a text into pieces, keeping each unknown piece as it was written."""

    @abstractmethod
    def join(self, pieces: Sequence[str]) -> str:
        """Join pieces into text, which undoes `split`."""

    @abstractmethod
    def with_added_tokens(self, tokens: Sequence[str], tags: Sequence[str]) -> "Tokenizer":
        """Return a copy with new ids: `tokens` match in text, and `tags` are special tokens."""

    def id_of(self, *names: str) -> int | None:
        """Return the id of the first of these pieces that the vocabulary has, or None."""
        return next((self._piece_ids[name] for name in names if name in self._piece_ids), None)

    @cached_property
    def _piece_ids(self) -> dict[str, int]:
        """The id of every piece, special tokens included."""
        return {piece: index for index, piece in enumerate(self.pieces(range(self.size)))}

    def special_token_template(self, pair: bool = False) -> list[int | None]:
        """Return the special ids that the tokenizer's library puts around one text or a pair.

        None stands for each text, so BERT's template for one text is `[CLS, None, SEP]`.
        """
        return [None, None] if pair else [None]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode a text that continues another, and so must gain no space at its start."""
        for prefix in ("a", "."):
            prefix_ids, ids = self.encode([prefix, prefix + text])
            if ids[: len(prefix_ids)] == prefix_ids:  # The prefix did not merge with the text.
                return ids[len(prefix_ids) :]
        return self.encode([text])[0]

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Decode ids that continue a text, keeping the leading space if they begin a word."""
        prefix_ids = self._dummy_prefix_ids
        return self.decode([*prefix_ids, *ids]).removeprefix(self.decode(prefix_ids))

    @cached_property
    def _dummy_prefix_ids(self) -> list[int]:
        """The ids of the text "a", which stands in for whatever precedes a continuation."""
        return self.encode(["a"])[0]

    def decode_apart(self, ids: Sequence[int]) -> list[str]:
        """Return what each token adds to a text. A character is with the token that ends it."""
        decoder = getincrementaldecoder("utf-8")("replace")
        return [
            decoder.decode(self.fragments.get(token) or self.decode_continuation([token]).encode())
            for token in ids
        ]

    @cached_property
    def fragments(self) -> dict[int, bytes]:
        """The bytes of each token that holds only a part of some character, by its id."""
        matches = enumerate(map(_BYTE_PIECE.fullmatch, self.pieces(range(self.size))))
        return {index: bytes.fromhex(match[1]) for index, match in matches if match}

    def without_broken_characters(self, text: str, ids: Sequence[int]) -> str:
        """Return the decoded `text` of some ids, less the U+FFFD of bytes that are no character."""
        if "\ufffd" not in text:
            return text
        content = b"".join(self.fragments.get(n) or self.decode([n]).encode() or b" " for n in ids)
        return text if "\ufffd".encode() in content else text.replace("\ufffd", "")

    def canonical(self, text: str) -> str:
        """Return an input in the one form that it shares with all canonically equivalent texts.

        A tokenizer from transformers reads its input as it does there, so that stays unchanged.
        """
        if text.isascii() or isinstance(text, Pieces) or self.hf_tokenizer_files:
            return text
        return self._spelling.of(text)

    @cached_property
    def _spelling(self) -> Spelling:
        """The Unicode form that the vocabulary is in."""
        whole = (index for index in range(self.size) if index not in self.fragments)
        return Spelling(self.decode([index]) for index in whole if index not in self.special_ids)

    def plain(self, text: str) -> str:
        """Detokenise a text that is already tokenised (`Pieces`); return any other unchanged."""
        return self.join(self.split(text)) if isinstance(text, Pieces) else text

    @property
    def fingerprint(self) -> str:
        """A hash of the tokenizer's files."""
        return hashlib.sha256(b"\0".join(self.files.values())).hexdigest()

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files into an existing folder."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


class JsonTokenizer(Tokenizer):
    """A Hugging Face `tokenizer.json`, with its padding, truncation and BPE dropout turned off."""

    filename = "tokenizer.json"

    def __init__(
        self, content: bytes, hf_tokenizer_files: Mapping[str, bytes] | None = None
    ) -> None:
        """Parse the bytes of a `tokenizer.json`, adding `</s>` if it has no EOS token."""
        self.content = content
        self.hf_tokenizer_files = hf_tokenizer_files or {}
        self._inner = inner = tokenizers.Tokenizer.from_buffer(content)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # A special token typed in a text is ordinary text.
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None
        added = inner.get_added_tokens_decoder()
        special = {token.content: index for index, token in added.items() if token.special}
        eos_names = [named_special_token(self.hf_tokenizer_files, "eos"), *_EOS_NAMES]
        eos_name = next((name for name in eos_names if name in special), None)
        if eos_name is None:
            eos_name = "</s>"
            inner.add_special_tokens([eos_name])
            special[eos_name] = inner.token_to_id(eos_name)
        self.eos = special[eos_name]
        description = json.loads(content)
        decoders = steps_of(description, "decoder")
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in decoders)
        model = description["model"]
        unk_name = model.get("unk_token")
        self.unk = inner.token_to_id(unk_name) if unk_name else model.get("unk_id")
        self.special_ids = frozenset(index for index in special.values() if index != self.unk)
        self.size = max(inner.get_vocab().values()) + 1

    @property
    def files(self) -> dict[str, bytes]:
        """The `tokenizer.json` and any transformers files that came with it, by file name."""
        return {self.filename: self.content, **self.hf_tokenizer_files}

    def describe(self) -> Description:
        """Return the parsed `tokenizer.json`, in the current format and with every field stated."""
        return json.loads(self._inner.to_str())

    def with_added_tokens(self, tokens: Sequence[str], tags: Sequence[str]) -> "JsonTokenizer":
        """Return a copy with these tokens, which match anywhere, and the tags as special tokens."""
        description = ready_for_tokens(self.describe(), tokens)
        extended = tokenizers.Tokenizer.from_str(json.dumps(description))
        extended.add_tokens([added_token(description, token) for token in tokens])
        extended.add_special_tokens(list(tags))
        return JsonTokenizer(extended.to_str().encode(), self.hf_tokenizer_files)

    def special_token_template(self, pair: bool = False) -> list[int | None]:
        """Return the special ids that surround a text or a pair, with None for each text."""
        encoding = self._inner.encode("a", "a" if pair else None)
        return template_of(encoding.ids, encoding.special_tokens_mask)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, spelling out any special token in it as ordinary text."""
        short_texts = [text for text in texts if len(text) <= WINDOW]
        encodings = iter(self._inner.encode_batch_fast(short_texts, add_special_tokens=False))
        encoded = (
            next(encodings).ids if len(text) <= WINDOW else encode_in_windows(text, self._ids)
            for text in texts
        )
        return list(map(self._spell_out_special_tokens, encoded))

    def _ids(self, text: str) -> list[int]:
        """Return the library's own ids for one text."""
        return self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def fragments(self) -> dict[int, bytes]:
        """The bytes of each token that holds only a part of some character, by its id."""
        if not self._is_byte_level:
            return super().fragments
        fragments = {}
        for piece, index in self._inner.get_vocab(with_added_tokens=False).items():
            content = piece.translate(_UNPRINTABLE_BYTES).encode("latin-1", "replace")
            if content.decode(errors="ignore").encode() != content:
                fragments[index] = content
        return fragments

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, special tokens included."""
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each id's token, or `<unusedN>` for an id that has none."""
        return [self._inner.id_to_token(index) or f"<unused{index}>" for index in ids]

    def split(self, text: str) -> list[str]:
        """Split a text into tokens, keeping the original characters of unknown ones."""
        encoding = self._inner.encode(text, add_special_tokens=False)
        pieces: list[str] = []
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index == self.unk:
                pieces.append(text[start:end])
            else:
                pieces += self.pieces(self._spell_out_special_tokens([index]))
        return pieces

    def join(self, pieces: Sequence[str]) -> str:
        """Join tokens with the tokenizer's decoder, or with spaces if it has none."""
        decoder = self._inner.decoder
        return decoder.decode(list(pieces)) if decoder else " ".join(pieces)

    def _spell_out_special_tokens(self, ids: list[int]) -> list[int]:
        """Replace each special token with the ids of its characters.

        Unigram and word-level models hold special tokens as ordinary pieces, so they match in text.
        """
        if self.special_ids.isdisjoint(ids):
            return ids
        text_ids = []
        for index in ids:
            if index not in self.special_ids:
                text_ids.append(index)
                continue
            for character in self._inner.id_to_token(index):
                text_ids += [piece.id for piece in self._inner.model.tokenize(character)]
        return text_ids


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. If it has no EOS token, the id after its last piece serves as one."""

    filename = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        """Parse the bytes of a SentencePiece model file."""
        self.content = content
        self._inner = inner = sentencepiece.SentencePieceProcessor(model_proto=content)
        piece_count = inner.get_piece_size()
        self.eos = inner.eos_id() if inner.eos_id() >= 0 else piece_count
        self.size = max(piece_count, self.eos + 1)
        self.unk = inner.unk_id()
        self.special_ids = frozenset({self.eos, *filter(inner.is_control, range(piece_count))})

    @property
    def files(self) -> dict[str, bytes]:
        """The serialised SentencePiece model, under its file name."""
        return {self.filename: self.content}

    def with_added_tokens(
        self, tokens: Sequence[str], tags: Sequence[str]
    ) -> "SentencePieceTokenizer":
        """Return a copy with the tokens as user-defined pieces and the tags as control pieces."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto.FromString(self.content)
        piece_types = ModelProto.SentencePiece
        if self.eos == len(model.pieces):  # EOS must become a real piece to keep its id.
            model.trainer_spec.eos_piece = "</s>"
            model.pieces.add(piece="</s>", type=piece_types.CONTROL)
        for token in tokens:
            model.pieces.add(piece=token.replace(" ", "▁"), type=piece_types.USER_DEFINED)
        for tag in tags:
            model.pieces.add(piece=tag, type=piece_types.CONTROL)
        return SentencePieceTokenizer(model.SerializeToString())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the SentencePiece ids of each text."""
        return self._inner.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that SentencePiece decodes from these ids."""
        return self._inner.decode(list(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each id's piece, or `</s>` for an id beyond the model's pieces."""
        piece_count = self._inner.get_piece_size()
        return [self._inner.id_to_piece(index) if index < piece_count else "</s>" for index in ids]

    def split(self, text: str) -> list[str]:
        """Split a text into SentencePiece pieces."""
        return self._inner.encode(text, out_type=str)

    def join(self, pieces: Sequence[str]) -> str:
        """Join pieces into text, turning any remaining `▁` into a space."""
        # SentencePiece leaves the ▁ in any piece that it does not know.
        return self._inner.decode_pieces(list(pieces)).replace("▁", " ") if pieces else ""


def template_of(ids: Sequence[int], special_mask: Sequence[int]) -> list[int | None]:
    """Return an encoding's special ids, with one None in place of each run of text."""
    template: list[int | None] = []
    for index, is_special in zip(ids, special_mask, strict=True):
        if is_special:
            template.append(index)
        elif not template or template[-1] is not None:
            template.append(None)
    return template


def read_existing_files(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return the content of each named file that the folder has, by name."""
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def hf_tokenizer_settings(hf_tokenizer_files: Mapping[str, bytes]) -> dict[str, Any]:
    """Merge the non-null settings in transformers' tokenizer files. `tokenizer_config` wins."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", TOKENIZER_CONFIG):
        if name in hf_tokenizer_files:
            content = json.loads(hf_tokenizer_files[name])
            settings |= {key: value for key, value in content.items() if value is not None}
    return settings


def named_special_token(hf_tokenizer_files: Mapping[str, bytes], role: str) -> str | None:
    """Return the token that transformers' files name for a role such as "eos", or None."""
    token = hf_tokenizer_settings(hf_tokenizer_files).get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def read_tokenizer(path: Path) -> Tokenizer:
    """Read a file that ends in `.json` as a `tokenizer.json`, and any other as SentencePiece's."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {path}: {error.strerror}") from error
    try:
        if path.suffix.lower() == ".json":
            return JsonTokenizer(content.removeprefix(BOM_UTF8))
        if not content:
            raise ValueError("SentencePiece would take an empty file for a model without pieces")
        return SentencePieceTokenizer(content)
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise InputError(
            f"{path} is neither a tokenizer.json nor a SentencePiece model; the name of the first "
            "must end in .json, and that of a WordPiece vocabulary in .txt"
        ) from error
