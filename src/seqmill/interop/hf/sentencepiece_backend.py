"""Rebuilding a SentencePiece model in `tokenizers`, which can put any tokens around a text."""

import re
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from seqmill.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer


def sentencepiece_backend(tokenizer: SentencePieceTokenizer) -> Any:
    """Return a `tokenizers.Tokenizer` that gives a SentencePiece model's ids and texts."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(tokenizer.content)
    special_tokens = tokenizer.pieces(sorted(tokenizer.special_ids))
    backend = tokenizers.Tokenizer(_build_model(proto, tokenizer))
    backend.normalizer = _build_normalizer(proto.normalizer_spec)
    # A user-defined piece is never merged or cut.
    whole = sorted((x.piece for x in proto.pieces if x.type == x.USER_DEFINED), key=len)[::-1]
    typed = [_cutting_pattern(token, tokenizer) for token in special_tokens]
    pattern = "|".join([*map(re.escape, whole), *typed])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(special_tokens)
    return backend


def _cutting_pattern(token: str, tokenizer: SentencePieceTokenizer) -> str:
    """Return a pattern for one character of a typed special token, to cut there so that it is text.

    The character is a known one if possible, since a run of unknown ones must stay one token.
    """
    cut = next((n for n, letter in enumerate(token) if tokenizer.id_of(letter) is not None), 0)
    before, letter, after = map(re.escape, (token[:cut], token[cut], token[cut + 1 :]))
    return f"(?<={before}){letter}(?={after})"


def _build_model(proto: Any, tokenizer: SentencePieceTokenizer) -> Any:
    """Return the BPE or unigram model of a SentencePiece `ModelProto`."""
    pieces = tokenizer.pieces(range(tokenizer.size))
    scores = {item.piece: item.score for item in proto.pieces}
    spec = proto.trainer_spec
    assert tokenizer.unk is not None
    if spec.model_type != spec.BPE:
        vocabulary = [(piece, scores.get(piece, 0.0)) for piece in pieces]
        return models.Unigram(vocabulary, tokenizer.unk, spec.byte_fallback)
    # SentencePiece merges whichever two neighbours make the piece with the highest score.
    ordinary = {item.piece for item in proto.pieces if item.type == item.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(filter(ordinary.__contains__, pieces), key=lambda x: -scores[x])
        for cut in range(1, len(piece))
        if piece[:cut] in ordinary and piece[cut:] in ordinary
    ]
    return models.BPE(
        {piece: index for index, piece in enumerate(pieces)},
        merges,
        unk_token=pieces[tokenizer.unk],
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=any(item.type == item.USER_DEFINED for item in proto.pieces),
    )


def _build_normalizer(spec: Any) -> Any:
    """Return the steps of a SentencePiece `NormalizerSpec`, which end by marking the spaces."""
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
