"""The training and validation corpora that the `data.*` keys describe.

A training corpus is its members joined, without any duplicates or held-out slices.
"""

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
from seqmill.data.holding_out import EMPTY_SLICE, HeldOutSlice, hash_text, held_out_slice
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.schema import Recipe
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log

SectionT = TypeVar("SectionT", bound=CorpusSection)
# A task's function from the keys of one corpus, and "train" or "valid", to that corpus. It finds
# the files without reading them.
FindCorpus = Callable[[SectionT, str], Corpus]


class NothingHeldOutError(InputError):
    """The error for a run with no `data.valid` whose corpus is too small to spare a slice."""


def training_corpus(
    data: SectionT, find_corpus: FindCorpus[SectionT], cache: Path | None
) -> Corpus:
    """Join the corpora of `data.train`, leaving out held-out slices and, if asked, duplicates.

    The validation files are checked first, since tokenising a large corpus takes minutes.
    """
    corpora = {name: find_corpus(member, "train") for name, member in data.members("train").items()}
    if len({type(corpus) for corpus in corpora.values()}) > 1:
        raise InputError("data.train lists both raw text and data that is already tokenised")
    if data.valid.given:
        for member in data.members("valid").values():
            list(find_corpus(member, "valid"))
    held_out_hashes: set[int] = set()
    for corpus in corpora.values():
        held_out_hashes.update(_hold_out_if_needed(data, corpus, cache).hashes)
    return concat_corpora(corpora, held_out_hashes, data.deduplicate)


def concat_corpora(
    corpora: dict[str, Corpus], held_out_hashes: Set[int] = frozenset(), deduplicate: bool = False
) -> Corpus:
    """Join named corpora end to end, without held-out units and, if asked, duplicates.

    A lone corpus may have the name "". It is returned as it is if nothing is to be left out.
    """
    first = next(iter(corpora.values()))
    if "" in corpora and not held_out_hashes and not deduplicate:
        return first
    parts = [part for corpus in corpora.values() for part in corpus.parts]
    return ConcatCorpus(
        first.key, parts, first.columns, first.reading, corpora, held_out_hashes, deduplicate
    )


def validation_corpus(recipe: Recipe, find_corpus: FindCorpus[Any]) -> Corpus:
    """Return the corpus of `data.valid`, or else the slice that `data.train` holds out.

    `recipe.data` must describe a single corpus, as each of `data.validation_sets()` does.
    """
    data = recipe.data
    if data.valid.given:
        return find_corpus(data, "valid")
    assert isinstance(data, CorpusSection)
    train = find_corpus(data, "train")
    cache = Path(data.cache).expanduser() if data.cache else None
    rows = _hold_out_if_needed(data, train, cache).rows
    if not rows:
        raise NothingHeldOutError("data.valid is missing")
    return HeldOut("the held-out slice", train.parts, train.columns, train.reading, train, rows)


def _hold_out_if_needed(data: CorpusSection, corpus: Corpus, cache: Path | None) -> HeldOutSlice:
    """Return a training corpus's held-out slice, which is empty if the run has no use for one."""
    if data.hold_out and corpus.is_text and not data.valid.given:
        return held_out_slice(corpus, data.hold_out, cache)
    return EMPTY_SLICE


class _DerivedCorpus(Corpus):
    """A corpus that is made from others, and tokenises its cells as the first of them does."""

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        """Tokenise a column's cells as the first underlying corpus does."""
        return self.first.encode(tokenizer, column, cells)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raise if the tokenizer cannot encode the cells of the underlying corpus."""
        self.first.check_tokenizer(tokenizer)


@dataclass(frozen=True)
class HeldOut(_DerivedCorpus):
    """The rows that a training corpus holds out for validation, kept in memory."""

    full_corpus: Corpus
    rows: list[Row]

    @property
    def first(self) -> Corpus:
        """The full corpus from which these rows were held out."""
        return self.full_corpus

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)


@dataclass(frozen=True)
class ConcatCorpus(_DerivedCorpus):
    """Several corpora end to end, without their held-out units and optionally their duplicates."""

    members: dict[str, Corpus]
    held_out_hashes: Set[int]  # Every member leaves out what any of them holds out.
    deduplicate: bool  # Duplicates are sought within each member, and not between them.

    @property
    def first(self) -> Corpus:
        """The first of the concatenated corpora."""
        return next(iter(self.members.values()))

    @property
    def starts(self) -> dict[str, int]:
        """The index of each member corpus's first part, by the corpus's name."""
        part_counts = (len(corpus.parts) for corpus in self.members.values())
        return dict(zip(self.members, accumulate(part_counts, initial=0), strict=False))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the member corpora, the held-out units and whether duplicates are dropped."""
        member_fingerprints = [corpus.fingerprint for corpus in self.members.values()]
        return fingerprint(member_fingerprints, sorted(self.held_out_hashes), self.deduplicate)

    def __iter__(self) -> Iterator[Row]:
        is_filtered = bool(self.held_out_hashes) or self.deduplicate
        for name, first_part in self.starts.items():
            rows = self._filter_rows(name) if is_filtered else self.members[name]
            if first_part == 0:
                yield from rows
            else:
                yield from (Row(first_part + row.part, row.line, row.cells) for row in rows)

    @cached_property
    def _duplicate_flags(self) -> dict[str, bytes]:
        """The result of `_flag_duplicates` for each member, by name."""
        return {name: _flag_duplicates(corpus) for name, corpus in self.members.items()}

    def _filter_rows(self, name: str) -> Iterator[Row]:
        """Yield a member's rows, with a gap in place of each duplicate or held-out unit."""
        corpus = self.members[name]
        # One corpus may be another's pairs the other way round, so both sides are compared.
        sides = 2 if len(self.members) > 1 and self.holds_pairs else 1
        for index, unit in enumerate(corpus.units()):
            is_duplicate = self.deduplicate and self._duplicate_flags[name][index] == 1
            if is_duplicate or self._is_held_out(unit[0].cells[:sides]):
                yield from corpus.gap(unit)
            else:
                yield from unit

    def _is_held_out(self, texts: tuple[str, ...]) -> bool:
        """Return whether any of these texts begins a unit that some member holds out."""
        if not self.held_out_hashes:  # The cells may then be token ids, which cannot be hashed.
            return False
        return not self.held_out_hashes.isdisjoint(map(hash_text, texts))


def _flag_duplicates(corpus: Corpus) -> bytes:
    """Return one byte for each unit, which is 1 if it repeats an earlier unit; and warn of any."""
    # Flat buffers take only 16 bytes for each unit.
    hashes = bytearray()
    locations = array("I")  # Each unit's part, and then its line.
    for unit in corpus.units():
        content = repr([row.cells for row in unit]).encode()
        hashes += hashlib.blake2b(content, digest_size=8).digest()
        locations.extend((unit[0].part, unit[0].line))
    is_duplicate = np.ones(len(hashes) // 8, bool)
    is_duplicate[np.unique(np.frombuffer(hashes, np.uint64), return_index=True)[1]] = False
    duplicates = np.flatnonzero(is_duplicate)
    if len(duplicates) > 0:
        examples = [corpus.where(locations[2 * i], locations[2 * i + 1]) for i in duplicates[:3]]
        log.warning(
            f"{corpus.key}: {counted(len(duplicates), 'duplicate')}, left out: "
            f"{first_few(examples, len(duplicates))}"
        )
    return is_duplicate.tobytes()
