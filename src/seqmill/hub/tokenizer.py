"""Loading the tokenizer of a model in transformers' format."""

from pathlib import Path

from seqmill.data.tokenizers.base import JsonTokenizer, Tokenizer
from seqmill.data.tokenizers.editing import without_ids_from
from seqmill.data.tokenizers.vocabulary import HF_TOKENIZER_FILES, load_tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require

_ANY_TOKENIZER_FILE = ("*[tT]okeniz*", "vocab.*", "*.model")
# These files do not say how their ids are used; only the model's class in transformers knows.
_NEED_CONVERTING = ("merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")


def load_hub_tokenizer(folder: Path, location: str, model_type: str) -> Tokenizer:
    """Return a folder's tokenizer. One without a `tokenizer.json` may need transformers."""
    if not any(any(folder.glob(pattern)) for pattern in _ANY_TOKENIZER_FILE):
        raise InputError(f"{location} holds no tokenizer; copy its tokenizer.json there")
    readable = [JsonTokenizer.filename, "vocab.txt"]
    if model_type in ("m2m_100", "marian"):
        readable.append("vocab.json")  # For these, it gives the ids of SentencePiece's pieces.
    is_readable = any((folder / name).is_file() for name in readable)
    if not is_readable and any((folder / name).is_file() for name in _NEED_CONVERTING):
        return _convert_with_transformers(folder, location)
    return load_tokenizer(folder)


def fit_to_rows(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """Return a tokenizer without the added tokens that a model of so many rows has no row for.

    Such a token in a text is then spelt in ordinary pieces, where transformers would crash.
    """
    if tokenizer.size <= rows or not isinstance(tokenizer, JsonTokenizer) or tokenizer.eos >= rows:
        return tokenizer
    files = without_ids_from(tokenizer.files, rows)
    return JsonTokenizer(files.pop(JsonTokenizer.filename), files)


def _convert_with_transformers(folder: Path, location: str) -> JsonTokenizer:
    """Have transformers turn a folder's older tokenizer files into a `tokenizer.json`."""
    hf = require("transformers", f"{location}, which has no tokenizer.json,", "transformers")
    try:
        converted = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        content = converted.backend_tokenizer.to_str().encode()
    except Exception as error:  # transformers has no class of its own for a bad folder.
        raise InputError(f"the tokenizer of {location} cannot become a tokenizer.json") from error
    paths = [folder / name for name in HF_TOKENIZER_FILES]
    return JsonTokenizer(
        content, {path.name: path.read_bytes() for path in paths if path.is_file()}
    )
