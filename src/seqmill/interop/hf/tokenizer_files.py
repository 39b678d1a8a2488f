"""A tokenizer as the files of a stock transformers tokenizer."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from seqmill.data.tokenizers.base import JsonTokenizer, SentencePieceTokenizer, Tokenizer
from seqmill.data.tokenizers.dictionary import Dictionary
from seqmill.interop.target import vocabulary
from seqmill.utils.extras import require
from seqmill.utils.files import write_json

Template = Sequence[int | str]  # Ids of markers, with `$A` and `$B` for the texts.
_SETTINGS = "tokenizer_config.json"


def has_sentencepiece(ours: Tokenizer) -> bool:
    return SentencePieceTokenizer.filename in ours.files


def write_as_it_came(folder: Path, ours: Tokenizer, changes: dict[str, Any]) -> None:
    """A hub model's own files, which must list whatever has been added to them."""
    ours.save(folder)
    settings = json.loads(ours.files.get(_SETTINGS, b"{}")) | changes
    if listed := settings.get("added_tokens_decoder"):
        if isinstance(ours, JsonTokenizer):
            added = {x.pop("id"): x for x in json.loads(ours.content)["added_tokens"]}
        else:
            table = json.loads(ours.files.get("added_tokens.json", b"{}"))
            added = {index: {"content": tag, "special": True} for tag, index in table.items()}
        settings["added_tokens_decoder"] = {str(index): x for index, x in added.items()} | listed
    write_json(folder / _SETTINGS, settings)


def write_new(
    folder: Path,
    ours: Tokenizer,
    roles: dict[str, int | None],
    single: Template,
    pair: Template | None = None,
    **options: Any,
) -> None:
    """`roles` are ids by transformers' names for them, such as `pad`."""
    hf, pieces = require("transformers", "this export", "transformers"), vocabulary(ours)
    options |= {
        f"{role}_token": pieces[n]
        for role, n in (roles | {"unk": ours.unk}).items()
        if n is not None
    }
    options["clean_up_tokenization_spaces"] = False
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as scratch:
        if has_sentencepiece(ours):
            stock = _marian(hf, ours, Path(scratch), options)
        else:
            inner = _inner(ours, pieces, options)
            markers = {x for x in (*single, *(pair or ())) if isinstance(x, int)}
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                _spelt(single, pieces),
                pair and _spelt(pair, pieces),
                [(pieces[n], n) for n in markers],
            )
            names = ["input_ids", *["token_type_ids"] * bool(pair), "attention_mask"]
            stock = hf.PreTrainedTokenizerFast(
                tokenizer_object=inner, model_input_names=names, **options
            )
        stock.save_pretrained(folder)


def _spelt(template: Template, pieces: list[str]) -> list[str]:
    second = template.index("$B") if "$B" in template else len(template)
    names = [item if isinstance(item, str) else pieces[item] for item in template]
    return [f"{name}:{int(place >= second)}" for place, name in enumerate(names)]


def _marian(hf: Any, ours: Tokenizer, scratch: Path, options: dict[str, Any]) -> Any:
    """The stock tokenizer that maps SentencePiece's pieces by a table."""
    (scratch / "spm").write_bytes(ours.files[SentencePieceTokenizer.filename])
    for name, own in (("source", ours.source), ("target", ours)):
        write_json(scratch / name, {x: n for n, x in enumerate(vocabulary(own))})
    files = [str(scratch / name) for name in ("spm", "spm", "source", "target")]
    two = ours.source is not ours
    return hf.MarianTokenizer(*files[: 3 + two], separate_vocabs=two, **options)


def _inner(ours: Tokenizer, pieces: list[str], options: dict[str, Any]) -> Any:
    if isinstance(ours, JsonTokenizer):
        inner = tokenizers.Tokenizer.from_buffer(ours.content)
        inner.no_padding()
        inner.no_truncation()
        return inner
    assert isinstance(ours, Dictionary)
    table = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(table, pieces[ours.unk]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options.setdefault("bos_token", pieces[0])
    return inner
