"""Choosing a run's tokenizer: the one given, or one learnt from the corpus and cached."""

import math
from itertools import islice
from pathlib import Path

from seqmill.data.binarised import Binarised
from seqmill.data.corpus import Corpus
from seqmill.data.dictionary import SOURCE_FILE, TARGET_FILE, Dictionary
from seqmill.data.tokenizer import (
    JsonTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    learn_tokenizer,
    read_tokenizer,
)
from seqmill.errors import InputError
from seqmill.files import fingerprint, staged
from seqmill.messages import log
from seqmill.recipe.schema import TokenizerSection

_METHOD = 1  # Raise it when the same corpus would give another vocabulary.
_SAMPLE_CHARACTERS = 200_000_000


def load_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer file, or the tokenizer of a model or run folder."""
    if not path.is_dir():
        return read_tokenizer(path)
    for folder in (path, path / "model"):
        json, spm = (folder / kind.filename for kind in (JsonTokenizer, SentencePieceTokenizer))
        if (folder / TARGET_FILE).is_file():
            segmenter = spm if spm.is_file() else None
            return Dictionary.open(folder / SOURCE_FILE, folder / TARGET_FILE, segmenter)
        if json.is_file() or spm.is_file():
            return read_tokenizer(json if json.is_file() else spm)
    raise InputError(f"{path} holds neither {json.name} nor {spm.name}")


def obtain_tokenizer(section: TokenizerSection, corpus: Corpus, cache: Path) -> Tokenizer:
    given = None if section.path is None else Path(section.path).expanduser()
    if isinstance(corpus, Binarised) and not (given and given.is_dir()):
        tokenizer: Tokenizer = Dictionary.open(*corpus.dictionaries, given)
        if section.vocab_size not in (None, tokenizer.size):
            raise InputError(f"{corpus.key} has its own dictionary; leave out tokenizer.vocab_size")
        return tokenizer
    if given is not None:
        return load_tokenizer(given)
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
    learnt = learn_tokenizer((cell for row in sample for cell in row.cells), size)
    with staged(path) as draft:
        draft.write_bytes(learnt.content)
    return learnt


def check_agrees(section: TokenizerSection, inherited: Tokenizer) -> None:
    """Refuse tokenizer keys that ask for another than the one that `model.init` brings."""
    path = section.path and Path(section.path).expanduser()
    if path and path.exists() and not load_tokenizer(path).files.items() <= inherited.files.items():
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
