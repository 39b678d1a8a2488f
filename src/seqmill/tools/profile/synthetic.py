"""Made-up data whose every batch has one shape, to profile a model without a corpus."""

import re
import string
from pathlib import Path

import numpy as np
import tokenizers

from seqmill.core.model_folder import ModelFolder
from seqmill.data.tokenizers.base import SPECIAL_TOKENS
from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.recipe.sources import Settings, merged
from seqmill.training.setup.request import read_request
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import user_path
from seqmill.utils.limits import SYNTHETIC_TOKENS

_DEFAULT_VOCAB_SIZE = 8000
_MIN_LENGTH = 4  # A sequence needs room for its special tokens and some text.
_SPECIAL_TOKENS = [*SPECIAL_TOKENS, "<mask>"]


def with_synthetic_data(settings: Settings, shape: str, batches: int, folder: Path) -> Settings:
    """Write `batches` batches of random text in `folder`, and return settings that train on it.

    `shape` is `SEQUENCESxLENGTH`, and for pairs may be `SEQUENCESxSOURCE:TARGET`.
    """
    sequences, lengths = _parse_shape(shape)
    if sequences * max(lengths) * batches > SYNTHETIC_TOKENS:
        raise InputError(
            f"--synthetic {shape}: {batches:,} such batches are over the limit of "
            f"{SYNTHETIC_TOKENS:,} tokens"
        )
    overrides: Settings = {
        "data.cache": None,
        "train.epochs": None,
        "train.batch_tokens": None,
        "stages": None,
        "data.train": "made-up",  # This only lets the recipe be parsed, and is replaced below.
        "train.batch_examples": sequences,
        "train.steps": 10**4,
    }
    settings = merged(settings, overrides)
    request = read_request(settings)
    recipe = request.recipe
    if recipe.model.init or recipe.tokenizer.path:
        words = _find_one_token_words(recipe.model.init, recipe.tokenizer.path)
    else:
        vocab_size = recipe.tokenizer.vocab_size or _DEFAULT_VOCAB_SIZE
        words = [f"w{n}" for n in range(vocab_size - len(_SPECIAL_TOKENS))]
        tokenizer = _write_word_tokenizer(words, folder)
        settings = merged(settings, {"tokenizer.path": tokenizer, "tokenizer.vocab_size": None})

    def write_lines(length: int) -> str:
        """Write a file of random lines of `length` words each, and return its path."""
        path = folder / f"lines-{length}.txt"
        draws = rng.mix("synthetic", np.arange(sequences * batches * length))
        word_ids = (draws % np.uint64(len(words))).reshape(-1, length)
        lines = (" ".join(words[i] for i in row) for row in word_ids.tolist())
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return str(path)

    settings = {key: value for key, value in settings.items() if not key.startswith("data.")}
    return merged(settings, request.recipe.synthetic_data(lengths, write_lines))


def _parse_shape(shape: str) -> tuple[int, list[int]]:
    """Return the number of sequences in a shape such as `64x32:16`, and its one or two lengths."""
    match = re.fullmatch(r"([1-9]\d{0,5})x(\d{1,5})(?::(\d{1,5}))?", shape)
    if not match:
        raise InputError(f"--synthetic {shape}: give sequences and their length, as in 64x32")
    sequences, *lengths = (int(number) for number in match.groups() if number)
    if min(lengths) < _MIN_LENGTH:
        raise InputError(f"--synthetic {shape}: a length is at least {_MIN_LENGTH}")
    return sequences, lengths


def _write_word_tokenizer(words: list[str], folder: Path) -> str:
    """Write a tokenizer that has one token for each word, and return its file's path."""
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    path = str(folder / "tokenizer.json")
    tokenizer.save(path)
    return path


def _find_one_token_words(model: str | None, tokenizer_path: str | None) -> list[str]:
    """Return the Latin letters that are one token each in a model's or a file's tokenizer."""
    if model:
        tokenizer = ModelFolder.open(model, None).task.tokenizer
    else:
        tokenizer = load_tokenizer(user_path(str(tokenizer_path)))
    letters = string.ascii_letters
    # A letter is tried twice, since it may be tokenised differently after a space.
    encoded = tokenizer.encode([f"{letter} {letter}" for letter in letters])
    words = [letter for letter, ids in zip(letters, encoded, strict=True) if len(ids) == 2]
    if not words:
        raise InputError("--synthetic needs a vocabulary in which some Latin letter is a word")
    return words
