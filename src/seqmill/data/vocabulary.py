"""Choosing a run's tokenizer: the one given, or one learnt from the corpus and cached."""

import math
from itertools import islice
from pathlib import Path

from seqmill.data.corpus import Corpus
from seqmill.data.tokenizer import Tokenizer, learn_tokenizer, load_tokenizer
from seqmill.errors import InputError
from seqmill.files import fingerprint, staged
from seqmill.messages import log
from seqmill.recipe.schema import TokenizerSection

_METHOD = 1  # Raise it when the same corpus would give another vocabulary.
_SAMPLE_CHARACTERS = 200_000_000


def obtain_tokenizer(section: TokenizerSection, corpus: Corpus, cache: Path) -> Tokenizer:
    if section.path is not None:
        return load_tokenizer(Path(section.path).expanduser())
    path = cache / f"tokenizer-{fingerprint(_METHOD, corpus.fingerprint, section.vocab_size)}.json"
    if path.is_file():
        try:
            return load_tokenizer(path)
        except InputError:
            log.warning("%s is damaged, and will be rebuilt", path)
    characters = sum(len(cell) for row in corpus for cell in row.cells)
    size = section.vocab_size or default_size(characters)
    log.info("Learning a vocabulary of up to %s pieces", f"{size:,}")
    sample = islice(corpus, 0, None, characters // _SAMPLE_CHARACTERS + 1)
    tokenizer = learn_tokenizer((cell for row in sample for cell in row.cells), size)
    with staged(path) as draft:
        draft.write_bytes(tokenizer.content)
    return tokenizer


def check_agrees(section: TokenizerSection, inherited: Tokenizer) -> None:
    """Refuse tokenizer keys that ask for another than the one that `model.init` brings."""
    path = section.path and Path(section.path).expanduser()
    if path and path.exists() and load_tokenizer(path).fingerprint != inherited.fingerprint:
        raise InputError("model.init brings its own tokenizer; leave out tokenizer.path")
    if section.vocab_size is not None and section.vocab_size < inherited.size:
        raise InputError(
            f"model.init brings its own tokenizer, of {inherited.size:,} pieces; "
            "leave out tokenizer.vocab_size"
        )


def default_size(characters: int) -> int:
    """About four times the root of the corpus size, on the ladder 500, 1,000, ... 32,000."""
    rung = round(math.log2(4 * math.sqrt(max(1, characters)) / 500))
    return 500 << min(max(rung, 0), 6)
