"""Vocabularies that are only a list of pieces: BERT's `vocab.txt`, and GluonNLP's JSON."""

import re
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from seqmill.data.tokenizers.base import JsonTokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json
from seqmill.utils.limits import VOCABULARY_BYTES
from seqmill.utils.text import read_lines

# These are special tokens in any vocabulary that lists them.
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>")


def read_pieces(path: Path) -> list[str] | None:
    """Return a vocabulary file's pieces in id order, or None for a file of another kind."""
    if path.suffix == ".txt":
        pieces = list(read_lines(path, option=None))
        while pieces and not pieces[-1]:
            pieces.pop()
        return pieces
    try:
        pieces = read_json(path, VOCABULARY_BYTES).get("idx_to_token", [])
    except InputError:
        return None
    if not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces):
        raise InputError(f"{path}: idx_to_token should be a list of strings")
    return pieces or None


def tokenizer_from_pieces(pieces: list[str], path: Path) -> JsonTokenizer:
    """Build a WordPiece tokenizer, which lower-cases text if no piece begins with a capital.

    `path` names the vocabulary in messages.
    """
    piece_ids = {piece: index for index, piece in enumerate(pieces)}
    unk_name = next((name for name in ("[UNK]", "<unk>") if name in piece_ids), None)
    if unk_name is None:
        raise InputError(f"{path} has no [UNK], so it is not a BERT vocabulary")
    word_starts = sum(piece.startswith("▁") for piece in pieces)
    continuations = sum(piece.startswith("##") for piece in pieces)
    if word_starts > continuations:
        raise InputError(
            f"{path} lists SentencePiece's pieces without their scores, so it cannot split text "
            "as that model did; set tokenizer.path to the SentencePiece model itself"
        )
    is_cased = any(re.fullmatch(r"(##)?[A-Z]\w*", piece) for piece in pieces)
    inner = tokenizers.Tokenizer(models.WordPiece(piece_ids, unk_token=unk_name))
    inner.normalizer = normalizers.BertNormalizer(lowercase=not is_cased)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    inner.add_special_tokens([name for name in (*_SPECIAL_TOKENS, unk_name) if name in piece_ids])
    return JsonTokenizer(inner.to_str().encode())
