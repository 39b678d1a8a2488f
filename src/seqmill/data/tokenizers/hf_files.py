"""The files of settings that transformers keeps beside a tokenizer's vocabulary."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

TOKENIZER_CONFIG = "tokenizer_config.json"
# These are the files that transformers may keep beside a tokenizer's vocabulary.
HF_TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def read_existing_files(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return the content of each named file that the folder has, by name."""
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def hf_tokenizer_settings(hf_tokenizer_files: Mapping[str, bytes]) -> dict[str, Any]:
    """Merge the non-null settings in transformers' tokenizer files. `tokenizer_config` wins."""
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", TOKENIZER_CONFIG):
        if name in hf_tokenizer_files:
            content = json.loads(hf_tokenizer_files[name])
            settings |= {key: value for key, value in content.items() if value is not None}
    return settings


def named_special_token(hf_tokenizer_files: Mapping[str, bytes], role: str) -> str | None:
    """Return the token that transformers' files name for a role such as "eos", or None."""
    token = hf_tokenizer_settings(hf_tokenizer_files).get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token
