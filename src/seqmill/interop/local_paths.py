"""Taking out of an export the paths that other libraries leave in their files."""

from pathlib import Path
from typing import Any

from seqmill.utils.files import read_json, write_json

_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
# transformers notes where it read a model from. It finds each such file again by its usual name.
_PATH_ENDINGS = ("_file", "_spm", "_dir")
_SENTENCEPIECE_HISTORY = (
    *("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv"),
    "self_test_data",
)


def remove_paths_from_settings(folder: Path) -> None:
    """Delete the keys of transformers' settings that say where a model's files once were."""
    for path in (folder / name for name in _SETTINGS_FILES):
        if path.is_file():
            settings = read_json(path)
            if (cleaned := _without_paths(settings)) != settings:
                write_json(path, cleaned)


def remove_sentencepiece_history(folder: Path) -> None:
    """Delete the paths of its corpus, and any sample sentences, from each SentencePiece model."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    for path in (*folder.glob("*.model"), *folder.glob("*.spm")):
        try:
            proto = ModelProto.FromString(path.read_bytes())
        except DecodeError:  # Another kind of tokenizer may have such a file too.
            continue
        proto.DiscardUnknownFields()  # Later releases no longer declare `self_test_data`.
        specs = [value for field, value in proto.ListFields() if field.name.endswith("_spec")]
        for message in (proto, *specs):
            for field, _ in message.ListFields():
                if field.name in _SENTENCEPIECE_HISTORY:
                    message.ClearField(field.name)
        path.write_bytes(proto.SerializeToString())


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings, and any that they nest, without the keys that hold a path."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and key.endswith(("name_or_path", *_PATH_ENDINGS)))
    }
