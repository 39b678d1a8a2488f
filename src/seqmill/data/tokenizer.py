"""Text to ids and back, for `tokenizers` files and SentencePiece models alike.

Text is only ever text: `</s>` typed in a sentence never becomes the end marker.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from seqmill.errors import InputError

# fairseq's order, which M2M100 shares.
_MARKERS = ["<s>", "<pad>", "</s>", "<unk>"]
_END_MARKERS = ["</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>", "[SEP]"]
# A word keeps its combining marks, so that Indic scripts are not cut at every vowel.
_WORDS = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


class Tokenizer(ABC):
    filename: str
    content: bytes  # The whole file.
    size: int
    eos: int  # Ends every sequence, and starts the decoder.
    unk: int | None  # None if any text can be encoded.
    control: frozenset[int]  # Ids that stand for no text.

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, without an end marker."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def save(self, folder: Path) -> None:
        (folder / self.filename).write_bytes(self.content)


class JsonTokenizer(Tokenizer):
    filename = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._inner = inner = tokenizers.Tokenizer.from_buffer(content)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None
        added = inner.get_added_tokens_decoder()
        special = {token.content: index for index, token in added.items() if token.special}
        end = next((name for name in _END_MARKERS if name in special), None)
        if end is None:
            end = "</s>"
            inner.add_special_tokens([end])
            special[end] = inner.token_to_id(end)
        self.eos = special[end]
        model = json.loads(content)["model"]
        unknown = model.get("unk_token")
        self.unk = inner.token_to_id(unknown) if unknown else model.get("unk_id")
        self.control = frozenset(index for index in special.values() if index != self.unk)
        self.size = max(inner.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self._spell_markers(item.ids) for item in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def _spell_markers(self, ids: list[int]) -> list[int]:
        """Unigram and word-level models hold their markers as ordinary pieces, and match them."""
        if self.control.isdisjoint(ids):
            return ids
        spelt = []
        for index in ids:
            if index not in self.control:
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
        self.control = frozenset({self.eos, *filter(inner.is_control, range(pieces))})

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._inner.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))


def load_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer file of either kind, or the one in a model or run folder."""
    if path.is_dir():
        names = (JsonTokenizer.filename, SentencePieceTokenizer.filename)
        found = [folder / name for folder in (path, path / "model") for name in names]
        if not (found := [file for file in found if file.is_file()]):
            raise InputError(f"{path} holds neither {names[0]} nor {names[1]}")
        path = found[0]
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


def learn_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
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
        special_tokens=_MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    inner.train_from_iterator(texts, trainer)
    return JsonTokenizer(inner.to_str().encode())
