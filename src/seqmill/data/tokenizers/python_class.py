"""Tokenizers that only a Python class of transformers can run, such as Japanese BERT's."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from seqmill.data.tokenizers.base import Tokenizer, template_of
from seqmill.data.tokenizers.hf_files import (
    HF_TOKENIZER_FILES,
    TOKENIZER_CONFIG,
    read_existing_files,
)
from seqmill.models.hf_model import quiet_transformers
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.files import read_json, scratch_folder

# By these settings a morphological analyser could be made to read any file, or to load a plug-in.
_UNSAFE_SETTINGS = {
    "mecab_kwargs": ("mecab_option",),
    "sudachi_kwargs": ("sudachi_config_path", "sudachi_resource_dir"),
}


@contextmanager
def building_tokenizer(folder: Path, location: str) -> Iterator[Any]:
    """Yield transformers, silenced, to build a folder's tokenizer; and explain any failure."""
    hf = require("transformers", f"the tokenizer of {location}", "transformers")
    path = folder / TOKENIZER_CONFIG
    settings = read_json(path) if path.is_file() else {}
    for group, keys in _UNSAFE_SETTINGS.items():
        for key in keys:
            if isinstance(settings.get(group), dict) and settings[group].get(key):
                raise InputError(f"{path}: {key} can name any file or plug-in; remove it")
    try:
        with quiet_transformers(), warnings.catch_warnings(action="ignore"):
            yield hf
    except InputError:
        raise
    except Exception as error:  # transformers has no class of its own for a bad folder.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"transformers cannot build the tokenizer of {location}: {reason}"
        ) from error


class PythonTokenizer(Tokenizer):
    """One of transformers' own tokenizer classes, with the files that it was built from."""

    def __init__(self, inner: Any, files: Mapping[str, bytes]) -> None:
        """Wrap a transformers tokenizer, and raise a `ValueError` if it has no EOS token."""
        self._inner = inner
        self.hf_tokenizer_files = files
        self.size = max(inner.get_vocab().values()) + 1
        self.eos = inner.sep_token_id if inner.eos_token_id is None else inner.eos_token_id
        if self.eos is None:
            raise ValueError(f"its {type(inner).__name__} has no token that ends a text")
        self.unk = inner.unk_token_id
        added = {index for index, token in inner.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset({*inner.all_special_ids, *added} - {self.unk})

    @classmethod
    def of(cls, inner: Any, folder: Path) -> Self:
        """Wrap the tokenizer that was built from a folder, and record its class in its files."""
        names = [*HF_TOKENIZER_FILES, *inner.vocab_files_names.values()]
        files = read_existing_files(folder, names)
        return cls(inner, _with_settings(files, tokenizer_class=type(inner).__name__))

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the tokenizer that a model folder of seqmill's stores."""
        with building_tokenizer(folder, str(folder)) as hf:
            inner = hf.AutoTokenizer.from_pretrained(
                folder, config=hf.PreTrainedConfig(), trust_remote_code=False, local_files_only=True
            )
            return cls.of(inner, folder)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Build a tokenizer from the contents of its files, by name."""
        with scratch_folder() as scratch:
            for name, content in files.items():
                (scratch / name).write_bytes(content)
            return cls.open(scratch)

    @property
    def files(self) -> dict[str, bytes]:
        """A copy of transformers' tokenizer files, by file name."""
        return dict(self.hf_tokenizer_files)

    def with_added_tokens(self, tokens: Sequence[str], tags: Sequence[str]) -> Self:
        """Return a copy whose settings list these ordinary tokens, and the tags as special ones."""
        listed = {
            index: token.__getstate__() for index, token in self._inner.added_tokens_decoder.items()
        }
        for index, name in enumerate([*tokens, *tags], self.size):
            listed[index] = {"content": name, "special": name in tags}
        # Given this list, transformers no longer looks for the special tokens in other files.
        roles = self._inner.special_tokens_map
        return self.from_files(_with_settings(self.files, added_tokens_decoder=listed, **roles))

    def special_token_template(self, pair: bool = False) -> list[int | None]:
        """Return the special ids that surround a text or a pair, with None for each text."""
        encoding = self._inner("a", "a" if pair else None, return_special_tokens_mask=True)
        return template_of(encoding["input_ids"], encoding["special_tokens_mask"])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, spelling out any special token in it as ordinary text."""
        return [self._inner.convert_tokens_to_ids(self.split(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, special tokens included."""
        return self.join(self.pieces(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each id's token, or `<unusedN>` for an id that has none."""
        piece_of = self._inner.convert_ids_to_tokens
        return [piece_of(int(index)) if index < self.size else f"<unused{index}>" for index in ids]

    def split(self, text: str) -> list[str]:
        """Split a text into tokens, of which none is special."""
        pieces = []
        for piece in self._inner.tokenize(text):
            if self._inner.convert_tokens_to_ids(piece) not in self.special_ids:
                pieces.append(piece)
                continue
            for character in piece:
                pieces += self._inner.tokenize(character)
        return pieces

    def join(self, pieces: Sequence[str]) -> str:
        """Join tokens into text, as the class does when it decodes."""
        text = self._inner.convert_tokens_to_string(list(pieces))
        cleans_up = self._inner.clean_up_tokenization_spaces
        return self._inner.clean_up_tokenization(text) if cleans_up else text


def _with_settings(files: Mapping[str, bytes], **changes: Any) -> dict[str, bytes]:
    """Return a tokenizer's files, with these changes to its `tokenizer_config.json`."""
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}")) | changes
    return {**files, TOKENIZER_CONFIG: json.dumps(settings).encode()}
