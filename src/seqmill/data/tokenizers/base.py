"""Text to ids and back, for `tokenizers` files and SentencePiece models alike.

Text is only ever text: `</s>` typed in a sentence never becomes the end marker.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from seqmill.utils.errors import InputError

# fairseq's order, which M2M100 shares.
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
_END_MARKERS = ["</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[SEP]"]
# A word keeps its combining marks, so that Indic scripts are not cut at every vowel.
_WORDS = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


class Pieces(str):
    """Text that is cut up already: a dictionary's symbols, with a space between each."""


class Tokenizer(ABC):
    size: int
    eos: int  # Ends every sequence, and starts the decoder.
    unk: int | None  # None if any text can be encoded.
    special_ids: frozenset[int]  # Ids that stand for no text.
    # What transformers keeps beside the vocabulary, to be handed back in an export.
    hf_tokenizer_files: Mapping[str, bytes] = {}
    takes_tokens = False  # Whether its text is itself tokens, as another program cut them.

    @property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What a model folder holds of it, by file name."""

    @property
    def source(self) -> "Tokenizer":
        """The tokenizer of a pair's first side, which may have a vocabulary of its own."""
        return self

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, without an end marker."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The ids' names in the vocabulary."""

    @abstractmethod
    def split(self, text: str) -> list[str]:
        """The pieces of a text, with each unknown one as it was written."""

    @abstractmethod
    def join(self, pieces: Sequence[str]) -> str:
        """The inverse of `split`."""

    @abstractmethod
    def adding(self, tokens: Sequence[str], tags: Sequence[str]) -> "Tokenizer":
        """A copy with new ids: `tokens` are found in text, and `tags` are control tokens."""

    def id_of(self, *names: str) -> int | None:
        """Of the first of these pieces that the vocabulary has."""
        return next((self._ids[name] for name in names if name in self._ids), None)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: index for index, piece in enumerate(self.pieces(range(self.size)))}

    def special_token_template(self, pair: bool = False) -> list[int | None]:
        """The ids that its own library would put around one text or two, each shown as None."""
        return [None, None] if pair else [None]

    def encode_onward(self, text: str) -> list[int]:
        """The ids of a text that goes on from another, and so gains no space at its start."""
        for stem in ("a", "."):
            head, whole = self.encode([stem, stem + text])
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode([text])[0]

    def decode_onward(self, ids: Sequence[int]) -> str:
        """The inverse: it begins with a space if the ids begin a word."""
        return self.decode([*self._stem, *ids]).removeprefix(self.decode(self._stem))

    @cached_property
    def _stem(self) -> list[int]:
        return self.encode(["a"])[0]

    def plain(self, text: str) -> str:
        return self.join(self.split(text)) if isinstance(text, Pieces) else text

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"\0".join(self.files.values())).hexdigest()

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


class JsonTokenizer(Tokenizer):
    filename = "tokenizer.json"

    def __init__(
        self, content: bytes, hf_tokenizer_files: Mapping[str, bytes] | None = None
    ) -> None:
        self.content, self.hf_tokenizer_files = content, hf_tokenizer_files or {}
        self._inner = inner = tokenizers.Tokenizer.from_buffer(content)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None
        added = inner.get_added_tokens_decoder()
        special = {token.content: index for index, token in added.items() if token.special}
        names = [named_special_token(self.hf_tokenizer_files, "eos"), *_END_MARKERS]
        end = next((name for name in names if name in special), None)
        if end is None:
            end = "</s>"
            inner.add_special_tokens([end])
            special[end] = inner.token_to_id(end)
        self.eos = special[end]
        model = json.loads(content)["model"]
        unknown = model.get("unk_token")
        self.unk = inner.token_to_id(unknown) if unknown else model.get("unk_id")
        self.special_ids = frozenset(index for index in special.values() if index != self.unk)
        self.size = max(inner.get_vocab().values()) + 1

    @property
    def files(self) -> dict[str, bytes]:
        return {self.filename: self.content, **self.hf_tokenizer_files}

    def adding(self, tokens: Sequence[str], tags: Sequence[str]) -> "JsonTokenizer":
        trial, inner = (tokenizers.Tokenizer.from_str(self._inner.to_str()) for _ in range(2))
        trial.add_tokens(["zq"])
        ids = trial.encode("a zq", add_special_tokens=False).ids
        # Most would drop the space before a new token, or spend a token on it.
        spaced = len(ids) > len(self._stem) + 1 or trial.decode(ids) != "a zq"
        inner.add_tokens([" " * spaced + token for token in tokens])
        inner.add_special_tokens(list(tags))
        return JsonTokenizer(inner.to_str().encode(), self.hf_tokenizer_files)

    def special_token_template(self, pair: bool = False) -> list[int | None]:
        found = self._inner.encode("a", "a" if pair else None)
        marked = [
            n if is_marker else None
            for n, is_marker in zip(found.ids, found.special_tokens_mask, strict=True)
        ]
        return [
            n
            for place, n in enumerate(marked)
            if n is not None or not place or marked[place - 1] is not None
        ]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._spell_markers(item.ids) for item in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._inner.id_to_token(index) or f"<unused{index}>" for index in ids]

    def split(self, text: str) -> list[str]:
        encoded, pieces = self._inner.encode(text, add_special_tokens=False), list[str]()
        for index, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            spelt = self.pieces(self._spell_markers([index]))
            pieces += [text[start:end]] if index == self.unk else spelt
        return pieces

    def join(self, pieces: Sequence[str]) -> str:
        decoder = self._inner.decoder
        return decoder.decode(list(pieces)) if decoder else " ".join(pieces)

    def _spell_markers(self, ids: list[int]) -> list[int]:
        """Unigram and word-level models hold their markers as ordinary pieces, and match them."""
        if self.special_ids.isdisjoint(ids):
            return ids
        spelt = []
        for index in ids:
            if index not in self.special_ids:
                spelt.append(index)
                continue
            for character in self._inner.id_to_token(index):
                spelt += [piece.id for piece in self._inner.model.tokenize(character)]
        return spelt


class SentencePieceTokenizer(Tokenizer):
    filename = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._inner = inner = sentencepiece.SentencePieceProcessor(model_proto=content)
        pieces = inner.get_piece_size()
        self.eos = inner.eos_id() if inner.eos_id() >= 0 else pieces
        self.size = max(pieces, self.eos + 1)
        self.unk = inner.unk_id()
        self.special_ids = frozenset({self.eos, *filter(inner.is_control, range(pieces))})

    @property
    def files(self) -> dict[str, bytes]:
        return {self.filename: self.content}

    def adding(self, tokens: Sequence[str], tags: Sequence[str]) -> "SentencePieceTokenizer":
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model, kinds = ModelProto.FromString(self.content), ModelProto.SentencePiece
        if self.eos == len(model.pieces):
            model.trainer_spec.eos_piece = "</s>"
            model.pieces.add(piece="</s>", type=kinds.CONTROL)
        for token in tokens:
            model.pieces.add(piece=token.replace(" ", "▁"), type=kinds.USER_DEFINED)
        for tag in tags:
            model.pieces.add(piece=tag, type=kinds.CONTROL)
        return SentencePieceTokenizer(model.SerializeToString())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._inner.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        own = self._inner.get_piece_size()
        return [self._inner.id_to_piece(index) if index < own else "</s>" for index in ids]

    def split(self, text: str) -> list[str]:
        return self._inner.encode(text, out_type=str)

    def join(self, pieces: Sequence[str]) -> str:
        # It leaves the mark in any piece that it does not know.
        return self._inner.decode_pieces(list(pieces)).replace("▁", " ") if pieces else ""


def hf_tokenizer_settings(hf_tokenizer_files: Mapping[str, bytes]) -> dict[str, Any]:
    """What transformers' files say of a tokenizer."""
    names = ("special_tokens_map.json", "tokenizer_config.json")
    each = [json.loads(hf_tokenizer_files[name]) for name in names if name in hf_tokenizer_files]
    return {key: value for own in each for key, value in own.items() if value is not None}


def named_special_token(hf_tokenizer_files: Mapping[str, bytes], role: str) -> str | None:
    found = hf_tokenizer_settings(hf_tokenizer_files).get(f"{role}_token")
    return found.get("content") if isinstance(found, dict) else found


def read_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer file of either kind."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {path}: {error.strerror}") from error
    try:
        text = content.removeprefix(b"\xef\xbb\xbf")
        if not text or (text.lstrip().startswith(b"{") and text.rstrip().endswith(b"}")):
            return JsonTokenizer(text)
        return SentencePieceTokenizer(content)
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise InputError(f"{path} is neither a tokenizer.json nor a SentencePiece model") from error


def learn_tokenizer(
    texts: Iterable[str], vocab_size: int, tags: Sequence[str] = ()
) -> JsonTokenizer:
    """Learn byte-level BPE, which gives any text back unchanged.

    Every text gains one leading space and loses it on decoding, so a sentence's first word has
    the same pieces as elsewhere. The result does not depend on the order of the texts.
    """
    inner = tokenizers.Tokenizer(models.BPE())
    inner.normalizer = normalizers.Prepend(" ")
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*SPECIAL_TOKENS, *tags],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    # It leaves a heap full of holes, which training would spread over. In glibc, another thread
    # has another heap.
    with ThreadPoolExecutor(1, "seqmill-vocabulary") as thread:
        thread.submit(inner.train_from_iterator, texts, trainer).result()
    return JsonTokenizer(inner.to_str().encode())
