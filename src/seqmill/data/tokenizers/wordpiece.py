"""Vocabularies that are only a list of pieces: BERT's `vocab.txt`, and GluonNLP's JSON."""

from pathlib import Path

import regex
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json
from seqmill.utils.limits import VOCABULARY_BYTES
from seqmill.utils.text import read_lines

# These are special tokens in any vocabulary that lists them.
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>")
_WORD_PIECE = regex.compile(r"(?:##)?([\p{L}\p{M}\p{N}\p{Join_Control}]+)")
_HAN_IN_WORD = regex.compile(r".\p{Unified_Ideograph}|\p{Unified_Ideograph}.")
_JOINER = regex.compile(r"\p{Join_Control}")  # Persian and Indic words are spelt with these.


def read_pieces(path: Path) -> list[str] | None:
    """Return a vocabulary file's pieces in id order, or None for a file of another kind."""
    if path.suffix.lower() == ".txt":
        pieces = list(read_lines(path, option=None))
        while pieces and not pieces[-1]:
            pieces.pop()
        return pieces
    if path.suffix.lower() not in (".json", ".vocab"):
        return None
    try:
        pieces = read_json(path, VOCABULARY_BYTES).get("idx_to_token", [])
    except InputError:
        return None
    if not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces):
        raise InputError(f"{path}: idx_to_token should be a list of strings")
    return pieces or None


def tokenizer_from_pieces(pieces: list[str], path: Path) -> JsonTokenizer:
    """Build a WordPiece tokenizer, which normalises text as BERT does unless that loses a piece.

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
    inner = tokenizers.Tokenizer(models.WordPiece(piece_ids, unk_token=unk_name))
    inner.normalizer = _normaliser_for(pieces)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    inner.add_special_tokens([name for name in (*_SPECIAL_TOKENS, unk_name) if name in piece_ids])
    return JsonTokenizer(inner.to_str().encode())


def _normaliser_for(pieces: list[str]) -> normalizers.BertNormalizer:
    """Return BERT's normaliser, without each step that would keep a listed word from matching."""
    words = "\n".join(match[1] for match in map(_WORD_PIECE.fullmatch, pieces) if match)
    is_cased = words != words.lower()
    stripping = normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False)
    has_marks = stripping.normalize_str(words) != words
    return normalizers.BertNormalizer(
        clean_text=not _JOINER.search(words),
        handle_chinese_chars=not _HAN_IN_WORD.search(words),
        strip_accents=False if has_marks else None,  # None strips them if it lower-cases.
        lowercase=not is_cased,
    )
