"""Reading a tokenizer from one file, whose ending says its kind."""

from codecs import BOM_UTF8
from pathlib import Path

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from seqmill.utils.errors import InputError


def read_tokenizer(path: Path) -> Tokenizer:
    """Read a file that ends in `.json` as a `tokenizer.json`, and any other as SentencePiece's."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tokenizer {path}: {error.strerror}") from error
    try:
        if path.suffix.lower() == ".json":
            return JsonTokenizer(content.removeprefix(BOM_UTF8))
        if not content:
            raise ValueError("SentencePiece would take an empty file for a model without pieces")
        return SentencePieceTokenizer(content)
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise InputError(
            f"{path} is neither a tokenizer.json nor a SentencePiece model; the name of the first "
            "must end in .json, and that of a WordPiece vocabulary in .txt"
        ) from error
