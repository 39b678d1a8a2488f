"""From the `data.*` keys to one corpus: its members joined, less repeats and a held-out slice."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from seqmill.data.corpus import Corpus, Row
from seqmill.data.holding_out import NOTHING, Slice, mark_of, slice_of
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.schema import Recipe
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log

D = TypeVar("D", bound=CorpusSection)
Read = Callable[[D, str], Corpus]  # The only corpus of a split, found but not yet read.


class NothingHeldOutError(InputError):
    """There is no `data.valid`, and a training corpus is too small to spare a slice."""


def training_corpus(data: D, read: Read[D], cache: Path | None) -> Corpus:
    """It checks the validation files too, since tokenising a large corpus takes minutes."""
    corpora = {name: read(view, "train") for name, view in data.members("train").items()}
    if len({type(corpus) for corpus in corpora.values()}) > 1:
        raise InputError("data.train lists both text and tokens that were made elsewhere")
    for view in data.members("valid").values() if data.valid.given else ():
        read(view, "valid").check()
    held = {mark for corpus in corpora.values() for mark in _slice(data, corpus, cache).marks}
    return concat_corpora(corpora, held, data.deduplicate)


def concat_corpora(
    corpora: dict[str, Corpus], held: Set[int] = frozenset(), deduplicate: bool = False
) -> Corpus:
    """One after another, less the units whose marks are `held`. An only one may be called ""."""
    first = next(iter(corpora.values()))
    if "" in corpora and not held and not deduplicate:
        return first
    parts = [part for corpus in corpora.values() for part in corpus.parts]
    return ConcatCorpus(first.key, parts, first.columns, first.reading, corpora, held, deduplicate)


def validation_corpus(recipe: Recipe, read: Read[Any]) -> Corpus:
    """For a recipe whose `data` is one of its `validation_sets`."""
    if recipe.data.valid.given:
        return read(recipe.data, "valid")
    assert isinstance(recipe.data, CorpusSection)
    whole, cache = read(recipe.data, "train"), recipe.data.cache
    if not (rows := _slice(recipe.data, whole, Path(cache).expanduser() if cache else None).rows):
        raise NothingHeldOutError("data.valid is missing")
    return HeldOut("the held-out slice", whole.parts, whole.columns, whole.reading, whole, rows)


def _slice(data: CorpusSection, corpus: Corpus, cache: Path | None) -> Slice:
    wanted = data.hold_out and corpus.is_text and not data.valid.given
    return slice_of(corpus, data.hold_out, cache) if wanted else NOTHING


class _Derived(Corpus):
    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        return self.first.encode(tokenizer, column, cells)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.first.check_tokenizer(tokenizer)


@dataclass(frozen=True)
class HeldOut(_Derived):
    whole: Corpus
    rows: list[Row]

    @property
    def first(self) -> Corpus:
        return self.whole

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)


@dataclass(frozen=True)
class ConcatCorpus(_Derived):
    members: dict[str, Corpus]
    held: Set[int]  # The marks of what any of them holds out.
    deduplicate: bool

    @property
    def first(self) -> Corpus:
        return next(iter(self.members.values()))

    @property
    def starts(self) -> dict[str, int]:
        firsts = accumulate((len(corpus.parts) for corpus in self.members.values()), initial=0)
        return dict(zip(self.members, firsts, strict=False))

    @cached_property
    def fingerprint(self) -> str:
        each = [corpus.fingerprint for corpus in self.members.values()]
        return fingerprint(each, sorted(self.held), self.deduplicate)

    def __iter__(self) -> Iterator[Row]:
        for name, start in self.starts.items():
            rows = self._kept(name) if self.held or self.deduplicate else self.members[name]
            yield from (Row(start + x.part, x.line, x.cells) for x in rows) if start else rows

    @cached_property
    def _repeats(self) -> dict[str, bytes]:
        return {name: _find_repeats(corpus) for name, corpus in self.members.items()}

    def _kept(self, name: str) -> Iterator[Row]:
        corpus = self.members[name]
        # One corpus may be another's pairs the other way round.
        sides = 2 if len(self.members) > 1 and self.holds_pairs else 1
        for number, unit in enumerate(corpus.units()):
            repeated = self.deduplicate and self._repeats[name][number]
            held = self.held and not self.held.isdisjoint(map(mark_of, unit[0].cells[:sides]))
            yield from corpus.gap(unit) if repeated or held else unit


def _find_repeats(corpus: Corpus) -> bytes:
    """For each unit, whether an earlier one is the same."""
    hashes, places = bytearray(), array("I")
    for unit in corpus.units():
        text = repr([row.cells for row in unit]).encode()
        hashes += hashlib.blake2b(text, digest_size=8).digest()
        places.extend(unit[0][:2])
    repeats = np.ones(len(hashes) // 8, bool)
    repeats[np.unique(np.frombuffer(hashes, np.uint64), return_index=True)[1]] = False
    if len(found := np.flatnonzero(repeats)):
        some = first_few([corpus.where(*places[2 * n : 2 * n + 2]) for n in found[:3]], len(found))
        log.warning(f"{corpus.key}: {counted(len(found), 'duplicate')}, left out: {some}")
    return repeats.tobytes()
