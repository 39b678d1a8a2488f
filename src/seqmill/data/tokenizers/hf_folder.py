"""The tokenizer of a folder in transformers' format, as `AutoTokenizer` builds it.

transformers takes little but the vocabulary from a `tokenizer.json`. The rest comes from the
tokenizer's class and from `tokenizer_config.json`. What it builds is kept as a new
`tokenizer.json`, so a stored model needs neither that library nor any one version of it.
"""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.editing import STAGES, Description, steps_of, with_clean_up
from seqmill.data.tokenizers.hf_files import (
    HF_TOKENIZER_FILES,
    TOKENIZER_CONFIG,
    hf_tokenizer_settings,
    read_existing_files,
)
from seqmill.data.tokenizers.hf_settings import agrees_with_settings, is_as_its_class_builds
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.piece_table import FILES as PIECE_TABLE_FILES
from seqmill.data.tokenizers.piece_table import VOCAB_FILE, PieceTable
from seqmill.data.tokenizers.python_class import PythonTokenizer, building_tokenizer
from seqmill.models.hf_model import transformers_config
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json, write_json

_CLEAN_UP = "clean_up_tokenization_spaces"
_CLEAN_UP_BPE = f"{_CLEAN_UP}_for_bpe_even_though_it_will_corrupt_output"


def load_hf_tokenizer(folder: Path, location: str) -> Tokenizer:
    """Return the tokenizer of a transformers folder, which messages call `location`."""
    hf_files = read_existing_files(folder, HF_TOKENIZER_FILES)
    try:
        tokenizer = _read_without_transformers(folder, hf_files)
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise InputError(f"the tokenizer in {folder} cannot be read: {error!r}") from error
    if tokenizer is not None:
        return tokenizer
    with building_tokenizer(folder, location) as hf:
        built = _auto_tokenizer(hf, folder, location)
        if not hasattr(built, "backend_tokenizer"):
            return PythonTokenizer.of(built, folder)
        return JsonTokenizer(json.dumps(_describe(built)).encode(), hf_files)


def pin_exported_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Make transformers run an exported `tokenizer.json` as it is, if its class would change it.

    The export then names the generic class, and the special tokens that its own class implied.
    """
    if not isinstance(tokenizer, JsonTokenizer):
        return
    with building_tokenizer(folder, "the export") as hf:
        built = _auto_tokenizer(hf, folder, "the export")
        theirs = _describe(built)
    ours = tokenizer.describe()
    if all(steps_of(ours, stage) == steps_of(theirs, stage) for stage in STAGES):
        return
    pinned = ours | {"post_processor": theirs["post_processor"]}
    (folder / JsonTokenizer.filename).write_text(json.dumps(pinned), encoding="utf-8")
    settings = read_json(folder / TOKENIZER_CONFIG) | built.special_tokens_map
    for key in ("add_prefix_space", "added_tokens_decoder", "auto_map", _CLEAN_UP_BPE):
        settings.pop(key, None)
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": built.model_input_names,
        "padding_side": built.padding_side,
        _CLEAN_UP: False,
    }
    write_json(folder / TOKENIZER_CONFIG, settings)


def _read_without_transformers(folder: Path, hf_files: Mapping[str, bytes]) -> Tokenizer | None:
    """Return a folder's tokenizer, or None if transformers, which is slow to import, must build it.

    Where that library is absent, a `tokenizer.json` serves unless its settings contradict it.
    """
    config = _read_config(folder)
    settings = hf_tokenizer_settings(hf_files)
    hf_class = settings.get("tokenizer_class") or config.get("tokenizer_class")
    json_path = folder / JsonTokenizer.filename
    table_files = read_existing_files(folder, PIECE_TABLE_FILES)
    if VOCAB_FILE in table_files and len(table_files) > 1:
        is_named = hf_class in ("MarianTokenizer", "M2M100Tokenizer")
        if is_named or not (hf_class or json_path.is_file()):
            return PieceTable({**table_files, **hf_files})
    if not json_path.is_file():
        return None
    written = JsonTokenizer(json_path.read_bytes().removeprefix(BOM_UTF8), hf_files)
    description = written.describe()
    if not agrees_with_settings(description, hf_files):
        return None
    is_final = is_as_its_class_builds(description, settings, config.get("model_type"), hf_class)
    if not is_final and find_spec("transformers"):
        return None
    if not _cleans_up(description, settings):
        return written
    return JsonTokenizer(json.dumps(with_clean_up(description)).encode(), hf_files)


def _auto_tokenizer(hf: Any, folder: Path, location: str) -> Any:
    """Return the tokenizer that one of transformers' own classes builds from a folder."""
    settings = _read_config(folder)
    is_known = settings.get("model_type") in hf.CONFIG_MAPPING
    config = transformers_config(settings) if is_known else hf.PreTrainedConfig()
    config.name_or_path = location.partition("@")[0]  # It corrects some models' classes by name.
    built = hf.AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, local_files_only=True
    )
    needed = built.vocab_files_names
    if "src_vocab_file" in needed:
        raise InputError(
            f"{location} has a {type(built).__name__}, whose two vocabularies cannot be used; "
            "import the model's fairseq checkpoint instead"
        )
    if hasattr(built, "backend_tokenizer") and not (folder / JsonTokenizer.filename).is_file():
        # Without its files, such a class builds an empty vocabulary and says nothing.
        names = [name for name in needed.values() if name != JsonTokenizer.filename]
        if not names or not all((folder / name).is_file() for name in names):
            raise InputError(f"{location} holds no tokenizer; copy its tokenizer.json there")
    return built


def _describe(built: Any) -> Description:
    """Return the `tokenizer.json` that encodes and decodes as a transformers tokenizer does."""
    description = json.loads(built.backend_tokenizer.to_str())
    settings = {name: getattr(built, name, False) for name in (_CLEAN_UP, _CLEAN_UP_BPE)}
    return with_clean_up(description) if _cleans_up(description, settings) else description


def _cleans_up(description: Description, settings: Mapping[str, Any]) -> bool:
    """Return whether transformers drops the spaces before punctuation in what this decodes."""
    is_spared = description["model"]["type"] == "BPE" and not settings.get(_CLEAN_UP_BPE)
    return bool(settings.get(_CLEAN_UP)) and not is_spared


def _read_config(folder: Path) -> dict[str, Any]:
    """Return a folder's `config.json`, or nothing if it holds only a tokenizer."""
    path = folder / "config.json"
    return read_json(path) if path.is_file() else {}
