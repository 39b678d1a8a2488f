"""Choosing a run's tokenizer: the one given, or one learnt from the corpus and cached."""

import math
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from seqmill.data.binarised import BinarisedCorpus
from seqmill.data.corpus import Corpus
from seqmill.data.tokenizers.base import (
    JsonTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    learn_tokenizer,
    read_tokenizer,
)
from seqmill.data.tokenizers.dictionary import SOURCE_FILE, TARGET_FILE, Dictionary
from seqmill.data.tokenizers.piece_table import FILES as PIECE_TABLE_FILES
from seqmill.data.tokenizers.piece_table import VOCAB_FILE, PieceTable
from seqmill.data.tokenizers.wordpiece import read_pieces, tokenizer_from_pieces
from seqmill.data.tokenizers.words import WORDS_FILE, WordTokenizer
from seqmill.recipe.schema import Recipe, TokenizerSection
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, fingerprint
from seqmill.utils.messages import log

_LEARNING_VERSION = 1  # Raise this when the same corpus would give another vocabulary.
_MAX_SAMPLE_CHARACTERS = 200_000_000  # A larger corpus is subsampled to learn a vocabulary.
# These are the files that transformers may keep beside a tokenizer's vocabulary.
HF_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer file, or the tokenizer of a run, a model folder or a transformers folder."""
    if not path.is_dir():
        pieces = read_pieces(path)
        return read_tokenizer(path) if pieces is None else tokenizer_from_pieces(pieces, path)
    for folder in (path, path / "model"):
        try:
            if tokenizer := _load_from_folder(folder):
                return tokenizer
        except InputError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise InputError(f"the tokenizer in {folder} cannot be read: {error!r}") from error
    raise InputError(f"{path} holds neither {JsonTokenizer.filename} nor a SentencePiece model")


def _load_from_folder(folder: Path) -> Tokenizer | None:
    """Read a folder's tokenizer, whose kind its file names show; or return None if it has none."""
    json_path = folder / JsonTokenizer.filename
    spm_path = folder / SentencePieceTokenizer.filename
    if (folder / TARGET_FILE).is_file():
        segmenter_path = spm_path if spm_path.is_file() else None
        return Dictionary.open(folder / SOURCE_FILE, folder / TARGET_FILE, segmenter_path)
    if (folder / WORDS_FILE).is_file():
        return WordTokenizer.open(folder / WORDS_FILE)
    hf_tokenizer_files = _read_existing_files(folder, HF_TOKENIZER_FILES)
    if json_path.is_file():
        return JsonTokenizer(json_path.read_bytes().removeprefix(BOM_UTF8), hf_tokenizer_files)
    table_files = _read_existing_files(folder, PIECE_TABLE_FILES)
    if VOCAB_FILE in table_files and len(table_files) > 1:
        return PieceTable(table_files | hf_tokenizer_files)
    if (folder / "vocab.txt").is_file():
        pieces = read_pieces(folder / "vocab.txt") or []
        return tokenizer_from_pieces(pieces, folder, hf_tokenizer_files)
    return read_tokenizer(spm_path) if spm_path.is_file() else None


def _read_existing_files(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return the content of each named file that the folder has, by name."""
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def choose_tokenizer(
    recipe: Recipe,
    corpus: Corpus,
    cache: Path,
    inherited: Tokenizer | None,
    tags: Sequence[str] = (),
) -> Tokenizer:
    """Return a run's tokenizer, extended by `tokenizer.add_tokens` and `tokenizer.add_tags`.

    `inherited` is the tokenizer of the weights that the run starts from. Without one, the
    tokenizer is loaded as the recipe says, or else learnt with `tags` as extra special tokens.
    """
    tokenizer = inherited or _load_or_learn(recipe.tokenizer, corpus, cache, tags)
    return _extend(tokenizer, recipe.tokenizer.add_tokens or [], recipe.tokenizer.add_tags or [])


def _extend(tokenizer: Tokenizer, tokens: Sequence[str], tags: Sequence[str]) -> Tokenizer:
    """Return the tokenizer with whichever of these tokens and special tokens it lacks."""
    for tag in tags:
        if tag in tokens or tokenizer.id_of(tag) not in (None, *tokenizer.special_ids):
            raise InputError(f"tokenizer.add_tags: {tag} is a piece of text; choose another name")
    split_or_unknown = [
        token
        for token, ids in zip(tokens, tokenizer.encode(tokens), strict=True)
        if len(ids) != 1 or ids == [tokenizer.unk]
    ]
    new_tokens = _missing_pieces(tokenizer, split_or_unknown)
    new_tags = _missing_pieces(tokenizer, tags)
    return (
        tokenizer.with_added_tokens(new_tokens, new_tags) if new_tokens or new_tags else tokenizer
    )


def _missing_pieces(tokenizer: Tokenizer, names: Iterable[str]) -> list[str]:
    """Return the distinct names that the vocabulary lacks, however it spells spaces."""
    return [
        name
        for name in dict.fromkeys(names)
        if tokenizer.id_of(name, f" {name}", name.replace(" ", "▁")) is None
    ]


def _load_or_learn(
    section: TokenizerSection, corpus: Corpus, cache: Path, tags: Sequence[str]
) -> Tokenizer:
    """Load `tokenizer.path` or a binarised corpus's dictionaries, or else learn a tokenizer."""
    path = None if section.path is None else Path(section.path).expanduser()
    first_corpus = corpus.first
    if isinstance(first_corpus, BinarisedCorpus) and (path is None or not path.is_dir()):
        dictionary = Dictionary.open(*first_corpus.dictionaries, path)
        if section.vocab_size not in (None, dictionary.size):
            raise InputError(f"{corpus.key} has its own dictionary; leave out tokenizer.vocab_size")
        return dictionary
    if path is None:
        return _learn_with_cache(corpus, section.vocab_size, cache, tags)
    tokenizer = load_tokenizer(path)
    if isinstance(tokenizer, WordTokenizer):
        raise InputError(f"tokenizer.path={path} has whole words, for task=songnet or elmo")
    return tokenizer


def _learn_with_cache(
    corpus: Corpus, vocab_size: int | None, cache: Path, tags: Sequence[str]
) -> Tokenizer:
    """Learn BPE from a corpus, unless the `cache` folder already holds the result."""
    name = fingerprint(_LEARNING_VERSION, corpus.fingerprint, vocab_size, *tags)
    path = cache / f"tokenizer-{name}.json"
    if path.is_file():
        try:
            return read_tokenizer(path)
        except InputError:
            log.warning("%s is damaged, and will be rebuilt", path)
    characters = sum(len(cell) for row in corpus for cell in row.cells)
    size = vocab_size or _default_vocab_size(characters)
    log.info("Learning a vocabulary of up to %s pieces", f"{size:,}")
    stride = characters // _MAX_SAMPLE_CHARACTERS + 1
    sample = islice(corpus, 0, None, stride)
    tokenizer = learn_tokenizer((cell for row in sample for cell in row.cells), size, tags)
    with atomic_write(path) as tmp_path:
        tmp_path.write_bytes(tokenizer.content)
    return tokenizer


def check_inherited_tokenizer(section: TokenizerSection, inherited: Tokenizer) -> None:
    """Raise if the `tokenizer.*` keys conflict with the tokenizer that `model.init` brings."""
    if section.path:
        path = Path(section.path).expanduser()
        if path.exists() and not load_tokenizer(path).files.items() <= inherited.files.items():
            raise InputError("model.init brings its own tokenizer; leave out tokenizer.path")
    if section.vocab_size is not None and section.vocab_size < inherited.size:
        raise InputError(
            f"model.init brings its own tokenizer, of {inherited.size:,} pieces; "
            "leave out tokenizer.vocab_size"
        )


def _default_vocab_size(characters: int) -> int:
    """Return about 4 * sqrt(characters), rounded to one of 500, 1,000, 2,000, ... 32,000."""
    doublings = round(math.log2(4 * math.sqrt(max(1, characters)) / 500))
    return 500 << min(max(doublings, 0), 6)
