"""The tokenizer interface, with implementations for `tokenizer.json` and SentencePiece models.

Text is only ever text: `</s>` typed in a sentence never becomes the EOS token.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from seqmill.utils.errors import InputError

# These are in fairseq's order, which M2M100 shares.
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
# The usual names of the EOS token, in order of preference.
_EOS_NAMES = ["</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[SEP]"]
# A word keeps its combining marks, so that Indic scripts are not cut at every vowel.
_WORD_PATTERN = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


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
        model = json.loads(content)["model"]
        unk_name = model.get("unk_token")
        self.unk = inner.token_to_id(unk_name) if unk_name else model.get("unk_id")
        self.special_ids = frozenset(index for index in special.values() if index != self.unk)
        self.size = max(inner.get_vocab().values()) + 1

    @property
    def files(self) -> dict[str, bytes]:
        """The `tokenizer.json` and any transformers files that came with it, by file name."""
        return {self.filename: self.content, **self.hf_tokenizer_files}

    def with_added_tokens(self, tokens: Sequence[str], tags: Sequence[str]) -> "JsonTokenizer":
        """Return a copy with these ordinary tokens added, and with the tags as special tokens."""
        prefix = " " if self._added_tokens_need_space() else ""
        extended = tokenizers.Tokenizer.from_str(self._inner.to_str())
        extended.add_tokens([prefix + token for token in tokens])
        extended.add_special_tokens(list(tags))
        return JsonTokenizer(extended.to_str().encode(), self.hf_tokenizer_files)

    def _added_tokens_need_space(self) -> bool:
        """Return whether an added token must include the space before it, by trying one.

        Most tokenizers would otherwise drop that space, or spend a token on it.
        """
        trial = tokenizers.Tokenizer.from_str(self._inner.to_str())
        trial.add_tokens(["zq"])
        ids = trial.encode("a zq", add_special_tokens=False).ids
        return len(ids) > len(self._dummy_prefix_ids) + 1 or trial.decode(ids) != "a zq"

    def special_token_template(self, pair: bool = False) -> list[int | None]:
        """Return the special ids that surround a text or a pair, with None for each text."""
        encoding = self._inner.encode("a", "a" if pair else None)
        template: list[int | None] = []
        for index, is_special in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_special:
                template.append(index)
            elif not template or template[-1] is not None:  # A run of text becomes one None.
                template.append(None)
        return template

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, spelling out any special token in it as ordinary text."""
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._spell_out_special_tokens(encoding.ids) for encoding in encodings]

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


def hf_tokenizer_settings(hf_tokenizer_files: Mapping[str, bytes]) -> dict[str, Any]:
    """Merge the non-null settings in transformers' tokenizer files. `tokenizer_config` wins."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if name in hf_tokenizer_files:
            content = json.loads(hf_tokenizer_files[name])
            settings |= {key: value for key, value in content.items() if value is not None}
    return settings


def named_special_token(hf_tokenizer_files: Mapping[str, bytes], role: str) -> str | None:
    """Return the token that transformers' files name for a role such as "eos", or None."""
    token = hf_tokenizer_settings(hf_tokenizer_files).get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def read_tokenizer(path: Path) -> Tokenizer:
    """Read a `tokenizer.json` or a SentencePiece model, telling them apart by their content."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {path}: {error.strerror}") from error
    try:
        text = content.removeprefix(BOM_UTF8)
        if not text or (text.lstrip().startswith(b"{") and text.rstrip().endswith(b"}")):
            return JsonTokenizer(text)
        return SentencePieceTokenizer(content)
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise InputError(f"{path} is neither a tokenizer.json nor a SentencePiece model") from error


def learn_tokenizer(
    texts: Iterable[str], vocab_size: int, tags: Sequence[str] = ()
) -> JsonTokenizer:
    """Learn byte-level BPE, which gives any text back unchanged. `tags` become special tokens.

    Every text gains one leading space and loses it on decoding, so a sentence's first word has
    the same pieces as elsewhere. The result does not depend on the order of the texts.
    """
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.normalizer = normalizers.Prepend(" ")
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*SPECIAL_TOKENS, *tags],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    # Learning BPE leaves a fragmented heap, which the model's training would then spread over.
    # In glibc, another thread has another heap.
    with ThreadPoolExecutor(1, "seqmill-vocabulary") as thread:
        thread.submit(bpe.train_from_iterator, texts, trainer).result()
    return JsonTokenizer(bpe.to_str().encode())
