"""Made-up data whose every update has one shape, to profile a model without a corpus."""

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

_VOCABULARY, _LEAST_LENGTH = 8000, 4
_SPECIAL = [*SPECIAL_TOKENS, "<mask>"]


def with_synthetic_data(settings: Settings, shape: str, updates: int, folder: Path) -> Settings:
    """`shape` is `SEQUENCESxLENGTH`, and for pairs may be `SEQUENCESxSOURCE:TARGET`."""
    found = re.fullmatch(r"([1-9]\d{0,5})x(\d{1,5})(?::(\d{1,5}))?", shape)
    if not found:
        raise InputError(f"--synthetic {shape}: give sequences and their length, as in 64x32")
    rows, *lengths = (int(x) for x in found.groups() if x)
    if min(lengths) < _LEAST_LENGTH:
        raise InputError(f"--synthetic {shape}: a length is at least {_LEAST_LENGTH}")
    own: Settings = dict.fromkeys(("data.cache", "train.epochs", "train.batch_tokens", "stages"))
    own |= {"data.train": "made-up", "train.batch_examples": rows, "train.steps": 10**4}
    request = read_request(settings := merged(settings, own))
    recipe = request.recipe
    if recipe.model.init or recipe.tokenizer.path:
        words = _known_words(recipe.model.init, recipe.tokenizer.path)
    else:
        size = recipe.tokenizer.vocab_size or _VOCABULARY
        words = [f"w{n}" for n in range(size - len(_SPECIAL))]
        own = {"tokenizer.path": _tokenizer_of(words, folder), "tokenizer.vocab_size": None}
        settings = merged(settings, own)

    def lines(length: int) -> str:
        path = folder / f"lines-{length}.txt"
        draws = rng.mix("synthetic", np.arange(rows * updates * length)) % np.uint64(len(words))
        text = (" ".join(words[n] for n in row) for row in draws.reshape(-1, length).tolist())
        path.write_text("".join(f"{line}\n" for line in text), "utf-8")
        return str(path)

    settings = {key: x for key, x in settings.items() if not key.startswith("data.")}
    return merged(settings, request.recipe.synthetic_data(lengths, lines))


def _tokenizer_of(words: list[str], folder: Path) -> str:
    ids = {piece: number for number, piece in enumerate([*_SPECIAL, *words])}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(_SPECIAL)
    made.save(path := str(folder / "tokenizer.json"))
    return path


def _known_words(model: str | None, path: str | None) -> list[str]:
    """Letters that are one token each."""
    tokenizer = (
        ModelFolder.open(model, None).task.tokenizer
        if model
        else load_tokenizer(Path(str(path)).expanduser())
    )
    letters = string.ascii_letters
    encoded = tokenizer.encode([f"{letter} {letter}" for letter in letters])
    if words := [x for x, ids in zip(letters, encoded, strict=True) if len(ids) == 2]:
        return words
    raise InputError("--synthetic needs a vocabulary in which some Latin letter is a word")
