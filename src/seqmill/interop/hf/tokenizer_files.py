"""Writing a tokenizer as the files of one of transformers' own tokenizer classes."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.dictionary import Dictionary
from seqmill.data.tokenizers.hf_files import TOKENIZER_CONFIG
from seqmill.data.tokenizers.hf_folder import pin_exported_tokenizer
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.piece_table import PieceTable
from seqmill.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from seqmill.interop.base import distinct_pieces
from seqmill.interop.hf.sentencepiece_backend import sentencepiece_backend
from seqmill.utils.extras import require
from seqmill.utils.files import scratch_folder, write_json

Template = Sequence[int | str]  # The ids of special tokens, around `$A` and `$B` for the texts.


def needs_marian_tokenizer(tokenizer: Tokenizer) -> bool:
    """Return whether SentencePiece cuts a tokenizer's text and another table numbers the pieces."""
    if isinstance(tokenizer, Dictionary):
        return not tokenizer.is_pretokenized
    return isinstance(tokenizer, PieceTable)


def write_hub_tokenizer(folder: Path, tokenizer: Tokenizer, **changes: Any) -> None:
    """Write a hub model's own tokenizer files, with these changes to `tokenizer_config.json`."""
    tokenizer.save(folder)
    settings = json.loads(tokenizer.files.get(TOKENIZER_CONFIG, b"{}")) | changes
    if listed := settings.get("added_tokens_decoder"):
        # Where this list exists, it must include the tokens that fine-tuning added.
        settings["added_tokens_decoder"] = _added_tokens(tokenizer) | listed
    write_json(folder / TOKENIZER_CONFIG, settings)
    pin_exported_tokenizer(folder, tokenizer)


def write_new_tokenizer(
    folder: Path,
    tokenizer: Tokenizer,
    roles: Mapping[str, int | None],
    single: Template,
    pair: Template | None = None,
    **options: Any,
) -> None:
    """Write a transformers tokenizer that frames one text by `single`, and two by `pair`.

    `roles` gives the ids of special tokens by transformers' names for them, such as `pad`.
    `options` are further arguments for the tokenizer's class.
    """
    hf = require("transformers", "this export", "transformers")
    pieces = distinct_pieces(tokenizer)
    for role, token in {"unk": tokenizer.unk, **roles}.items():
        if token is not None:
            options[f"{role}_token"] = pieces[token]
    options["clean_up_tokenization_spaces"] = False
    with warnings.catch_warnings(action="ignore"), scratch_folder() as scratch:
        if _suits_marian_tokenizer(tokenizer, single):
            hf_tokenizer = _build_marian_tokenizer(hf, tokenizer, scratch, options)
        else:
            if isinstance(tokenizer, Dictionary):
                options.setdefault("bos_token", pieces[0])
            backend = _build_backend(tokenizer, pieces)
            backend.post_processor = _build_post_processor(single, pair, pieces)
            input_names = ["input_ids", "attention_mask"]
            if pair:
                input_names.insert(1, "token_type_ids")
            hf_tokenizer = hf.PreTrainedTokenizerFast(
                tokenizer_object=backend, model_input_names=input_names, **options
            )
        hf_tokenizer.save_pretrained(folder)


def _suits_marian_tokenizer(tokenizer: Tokenizer, single: Template) -> bool:
    """Return whether `MarianTokenizer`, which runs SentencePiece itself, can frame the texts."""
    has_sentencepiece = SentencePieceTokenizer.filename in tokenizer.files
    return has_sentencepiece and list(single) == ["$A", tokenizer.eos]


def _added_tokens(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return a tokenizer's added tokens by id, in the form of `added_tokens_decoder`."""
    if isinstance(tokenizer, JsonTokenizer):
        entries = json.loads(tokenizer.content)["added_tokens"]
        return {str(entry.pop("id")): entry for entry in entries}
    id_of_tag = json.loads(tokenizer.files.get("added_tokens.json", b"{}"))
    return {str(index): {"content": tag, "special": True} for tag, index in id_of_tag.items()}


def _build_marian_tokenizer(
    hf: Any, tokenizer: Tokenizer, scratch: Path, options: dict[str, Any]
) -> Any:
    """Return a `MarianTokenizer`, the class that maps SentencePiece's pieces to ids by a table.

    It reads its files from `scratch`, which must exist until the tokenizer has been saved.
    """
    (scratch / "spm").write_bytes(tokenizer.files[SentencePieceTokenizer.filename])
    for name, side in (("source", tokenizer.source), ("target", tokenizer)):
        id_of_piece = {piece: index for index, piece in enumerate(distinct_pieces(side))}
        write_json(scratch / name, id_of_piece)
    has_two_vocabularies = tokenizer.source is not tokenizer
    return hf.MarianTokenizer(
        source_spm=str(scratch / "spm"),
        target_spm=str(scratch / "spm"),
        vocab=str(scratch / "source"),
        target_vocab_file=str(scratch / "target") if has_two_vocabularies else None,
        separate_vocabs=has_two_vocabularies,
        **options,
    )


def _build_backend(tokenizer: Tokenizer, pieces: list[str]) -> Any:
    """Return a `tokenizers.Tokenizer` for a `tokenizer.json`, SentencePiece or a dictionary."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        return sentencepiece_backend(tokenizer)
    if isinstance(tokenizer, JsonTokenizer):
        backend = tokenizers.Tokenizer.from_buffer(tokenizer.content)
        backend.no_padding()
        backend.no_truncation()
        return backend
    assert isinstance(tokenizer, Dictionary)
    id_of_piece = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(id_of_piece, pieces[tokenizer.unk]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return backend


def _build_post_processor(single: Template, pair: Template | None, pieces: list[str]) -> Any:
    """Return the step of a `tokenizers.Tokenizer` that adds the templates' special tokens."""
    special_ids = {item for item in (*single, *(pair or ())) if isinstance(item, int)}
    return tokenizers.processors.TemplateProcessing(
        _spell_template(single, pieces),
        _spell_template(pair, pieces) if pair else None,
        [(pieces[token], token) for token in special_ids],
    )


def _spell_template(template: Template, pieces: list[str]) -> list[str]:
    """Return a template's items as `name:segment`. The second segment begins at `$B`."""
    second_start = template.index("$B") if "$B" in template else len(template)
    names = [item if isinstance(item, str) else pieces[item] for item in template]
    return [f"{name}:{int(position >= second_start)}" for position, name in enumerate(names)]
