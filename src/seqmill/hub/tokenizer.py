"""Fitting a hub model's tokenizer to its embeddings."""

import json
from collections.abc import Mapping

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.editing import without_ids_from
from seqmill.data.tokenizers.hf_files import TOKENIZER_CONFIG, hf_tokenizer_settings
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.piece_table import PieceTable
from seqmill.data.tokenizers.python_class import PythonTokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import shown

_NO_LIMIT = 10**7  # transformers writes a huge length to mean that there is no limit.


def declared_length(tokenizer: Tokenizer) -> int | None:
    """Return the most tokens that a hub tokenizer's files allow, or None if they set no limit."""
    length = hf_tokenizer_settings(tokenizer.hf_tokenizer_files).get("model_max_length", _NO_LIMIT)
    if not isinstance(length, int | float):
        raise InputError(
            f"{TOKENIZER_CONFIG}: model_max_length={shown(length)}: should be a number"
        )
    return int(length) if 0 < length < _NO_LIMIT else None


def fit_to_rows(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """Return a tokenizer without the added tokens that a model of so many rows has no row for.

    Such a token in a text is then spelt in ordinary pieces, where transformers would crash.
    """
    if tokenizer.size <= rows or tokenizer.eos >= rows:
        return tokenizer
    hf_files = _unlisted_from(tokenizer.hf_tokenizer_files, rows)
    if isinstance(tokenizer, JsonTokenizer):
        content = json.dumps(without_ids_from(tokenizer.describe(), rows)).encode()
        return JsonTokenizer(content, hf_files)
    if isinstance(tokenizer, PieceTable):
        return PieceTable(hf_files)
    return PythonTokenizer.from_files(hf_files)


def _unlisted_from(hf_files: Mapping[str, bytes], first_id: int) -> dict[str, bytes]:
    """Return transformers' tokenizer files, without the ids that they list from `first_id` on."""
    files = dict(hf_files)
    if "added_tokens.json" in files:
        listed = json.loads(files["added_tokens.json"])
        kept = {name: index for name, index in listed.items() if index < first_id}
        files["added_tokens.json"] = json.dumps(kept).encode()
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}"))
    if listed := settings.get("added_tokens_decoder"):
        kept = {index: token for index, token in listed.items() if int(index) < first_id}
        files[TOKENIZER_CONFIG] = json.dumps(settings | {"added_tokens_decoder": kept}).encode()
    return files
