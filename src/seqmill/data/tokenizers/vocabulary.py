"""Choosing a run's tokenizer: the one given, or one learnt from the corpus and cached."""

import math
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from seqmill.data.binarised import Binarised
from seqmill.data.corpus import Corpus
from seqmill.data.tokenizers.base import (
    JsonTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    learn_tokenizer,
    read_tokenizer,
)
from seqmill.data.tokenizers.dictionary import SOURCE_FILE, TARGET_FILE, Dictionary
from seqmill.data.tokenizers.piece_table import FILES as TABLE_FILES
from seqmill.data.tokenizers.piece_table import TABLE, PieceTable
from seqmill.data.tokenizers.wordpiece import read_pieces, tokenizer_of
from seqmill.data.tokenizers.words import FILE as WORDS_FILE
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.recipe.schema import Recipe, TokenizerSection
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, fingerprint
from seqmill.utils.messages import log

_METHOD = 1  # Raise it when the same corpus would give another vocabulary.
_SAMPLE_CHARACTERS = 200_000_000
HF_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer file, or the tokenizer of a run, a model folder or transformers' folder."""
    if not path.is_dir():
        pieces = read_pieces(path)
        return read_tokenizer(path) if pieces is None else tokenizer_of(pieces, path)
    for folder in (path, path / "model"):
        try:
            if found := _in_folder(folder):
                return found
        except InputError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise InputError(f"the tokenizer in {folder} cannot be read: {error!r}") from error
    raise InputError(f"{path} holds neither {JsonTokenizer.filename} nor a SentencePiece model")


def _in_folder(folder: Path) -> Tokenizer | None:
    def contents(names: Iterable[str]) -> dict[str, bytes]:
        return {x: (folder / x).read_bytes() for x in names if (folder / x).is_file()}

    json, spm = (folder / kind.filename for kind in (JsonTokenizer, SentencePieceTokenizer))
    if (folder / TARGET_FILE).is_file():
        segmenter = spm if spm.is_file() else None
        return Dictionary.open(folder / SOURCE_FILE, folder / TARGET_FILE, segmenter)
    if (folder / WORDS_FILE).is_file():
        return WordTokenizer.open(folder / WORDS_FILE)
    hf_tokenizer_files = contents(HF_TOKENIZER_FILES)
    if json.is_file():
        return JsonTokenizer(json.read_bytes().removeprefix(BOM_UTF8), hf_tokenizer_files)
    if TABLE in (files := contents(TABLE_FILES)) and len(files) > 1:
        return PieceTable(files | hf_tokenizer_files)
    if (folder / "vocab.txt").is_file():
        return tokenizer_of(read_pieces(folder / "vocab.txt") or [], folder, hf_tokenizer_files)
    return read_tokenizer(spm) if spm.is_file() else None


def choose_tokenizer(
    recipe: Recipe, corpus: Corpus, cache: Path, origin: Tokenizer | None, tags: Sequence[str] = ()
) -> Tokenizer:
    """`origin` is that of the weights that the run starts from. A learnt one also has `tags`."""
    section = recipe.tokenizer
    tokenizer = origin or _given_or_learnt(section, corpus, cache, tags)
    tokens, tags = section.add_tokens or [], section.add_tags or []
    for tag in tags:
        if tag in tokens or tokenizer.id_of(tag) not in (None, *tokenizer.special_ids):
            raise InputError(f"tokenizer.add_tags: {tag} is a piece of text; choose another name")
    whole = [len(ids) == 1 and ids != [tokenizer.unk] for ids in tokenizer.encode(tokens)]
    tokens = [x for x, known in zip(tokens, whole, strict=True) if not known]
    tokens, tags = (
        [x for x in dict.fromkeys(own) if tokenizer.id_of(x, f" {x}", x.replace(" ", "▁")) is None]
        for own in (tokens, tags)
    )
    return tokenizer.adding(tokens, tags) if tokens or tags else tokenizer


def _given_or_learnt(
    section: TokenizerSection, corpus: Corpus, cache: Path, tags: Sequence[str]
) -> Tokenizer:
    given = None if section.path is None else Path(section.path).expanduser()
    if isinstance(first := corpus.first, Binarised) and not (given and given.is_dir()):
        tokenizer: Tokenizer = Dictionary.open(*first.dictionaries, given)
        if section.vocab_size not in (None, tokenizer.size):
            raise InputError(f"{corpus.key} has its own dictionary; leave out tokenizer.vocab_size")
        return tokenizer
    if given is not None:
        if isinstance(tokenizer := load_tokenizer(given), WordTokenizer):
            raise InputError(f"tokenizer.path={given} has whole words, for task=songnet or elmo")
        return tokenizer
    name = fingerprint(_METHOD, corpus.fingerprint, section.vocab_size, *tags)
    path = cache / f"tokenizer-{name}.json"
    if path.is_file():
        try:
            return read_tokenizer(path)
        except InputError:
            log.warning("%s is damaged, and will be rebuilt", path)
    characters = sum(len(cell) for row in corpus for cell in row.cells)
    size = section.vocab_size or default_size(characters)
    log.info("Learning a vocabulary of up to %s pieces", f"{size:,}")
    sample = islice(corpus, 0, None, characters // _SAMPLE_CHARACTERS + 1)
    learnt = learn_tokenizer((cell for row in sample for cell in row.cells), size, tags)
    with atomic_write(path) as tmp_path:
        tmp_path.write_bytes(learnt.content)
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
