"""Vocabularies that are only a list of pieces: BERT's `vocab.txt`, and GluonNLP's JSON."""

import re
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from seqmill.data.tokenizers.base import JsonTokenizer, hf_tokenizer_settings
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json
from seqmill.utils.messages import log
from seqmill.utils.text import read_lines

_MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def read_pieces(path: Path) -> list[str] | None:
    """By id; or None, for a file of another kind."""
    if path.suffix == ".txt":
        pieces = list(read_lines(path, option=None))
        while pieces and not pieces[-1]:
            pieces.pop()
        return pieces
    try:
        pieces = read_json(path).get("idx_to_token", [])
    except InputError:
        return None
    if not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces):
        raise InputError(f"{path}: idx_to_token should be a list of texts")
    return pieces or None


def tokenizer_of(
    pieces: list[str], path: Path, hf_tokenizer_files: Mapping[str, bytes] | None = None
) -> JsonTokenizer:
    """Text is lower-cased if the pieces hold no capitals."""
    table = {piece: index for index, piece in enumerate(pieces)}
    unknown = next((name for name in ("[UNK]", "<unk>") if name in table), None)
    if unknown is None:
        raise InputError(f"{path} has no [UNK], so it is not a BERT vocabulary")
    if sum(piece.startswith("▁") for piece in pieces) > sum(x.startswith("##") for x in pieces):
        log.warning(
            f"{path} lists SentencePiece's pieces without their scores, so text is cut into the "
            "fewest, which may not be how that model cut it"
        )
        inner = tokenizers.Tokenizer(models.Unigram([(x, -1.0) for x in pieces], table[unknown]))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        cased = any(re.fullmatch(r"(##)?[A-Z]\w*", piece) for piece in pieces)
        lower = hf_tokenizer_settings(hf_tokenizer_files or {}).get("do_lower_case", not cased)
        inner = tokenizers.Tokenizer(models.WordPiece(table, unk_token=unknown))
        inner.normalizer = normalizers.BertNormalizer(lowercase=lower)
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    inner.add_special_tokens(
        [name for name in (*_MARKERS, "<s>", "</s>", unknown) if name in table]
    )
    return JsonTokenizer(inner.to_str().encode(), hf_tokenizer_files)
