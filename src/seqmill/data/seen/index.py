"""The keys of every example of a corpus, by which its copies in other corpora are found.

An example is a pair, a poem, a row of a table or one line of a document. It has three keys: those
of its two texts (see `Corpus.keyed_units`), and one for the example as a whole. Two examples match
if they share any key, except that of a text which is common in either one's corpus.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqmill.data.cache import cached_array
from seqmill.data.corpus import Corpus
from seqmill.data.matching import Commonness
from seqmill.utils import rng
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few

Mask = NDArray[np.bool_]  # One flag for each example of a corpus.
KEY = np.dtype("<u8")
NO_KEYS: rng.Keys = np.zeros(0, KEY)

_FORMAT = 1  # The version of the cached arrays, which is hashed into their names.
_AT_ONCE = 2**20  # Working on this many examples or keys at a time bounds the memory.
_ROWS_AT_ONCE = 2**14
_FEWEST_IN_A_NEW_TASK = 20
_SHARE_IN_A_NEW_TASK = 0.9
_TEXTS = ("first", "second")
_EXAMPLE = np.dtype(
    [
        ("first", KEY),
        ("second", KEY),
        ("rank", KEY),  # The `rank_of` its unit's first text.
        ("characters", "<u4"),  # The size of its unit, in a unit's first example, and else 0.
        ("position", "<u4"),  # Its place in its unit, from 0.
        ("part", "<u4"),
        ("line", "<u4"),
    ]
)


def rank_of(text: str) -> int:
    """Return the 56-bit hash by which units are held out, lowest first. Stored runs rely on it."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def contains(sorted_keys: rng.Keys, keys: rng.Keys) -> Mask:
    """Return whether each of `keys` is among `sorted_keys`."""
    if not len(sorted_keys):
        return np.zeros(keys.shape, bool)
    return sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip") == keys


def distinct(blocks: Iterator[rng.Keys] | list[rng.Keys]) -> rng.Keys:
    """Return the keys of some arrays in order, once each, and without the blank key."""
    keys = np.sort(np.concatenate([NO_KEYS, *blocks], axis=None))
    return keys[np.diff(keys, prepend=NO_KEYS.dtype.type(0)) != 0]


def key_ranges(count: int) -> list[tuple[np.uint64, np.uint64]]:
    """Return the lowest and highest key of ranges that divide `count` hashes into small shares."""
    parts = count // (2 * _AT_ONCE) + 1
    bounds = [2**64 * number // parts for number in range(parts + 1)]
    return [(np.uint64(bounds[n]), np.uint64(bounds[n + 1] - 1)) for n in range(parts)]


class ExampleIndex:
    """A corpus's examples as hashes, which are mapped from the cache if there is one."""

    def __init__(self, corpus: Corpus, cache: Path | None) -> None:
        """Read the corpus to its end, unless the cache has its index."""
        self.corpus = corpus
        self.name = fingerprint(
            _FORMAT, type(corpus).__name__, corpus.holds_pairs, corpus.fingerprint
        )
        self.examples = cached_array(cache, f"examples-{self.name}", _EXAMPLE, _describe(corpus))
        self._common = [
            cached_array(cache, f"common-{text}-{self.name}", KEY, self._find_common(text, rule))
            if rule
            else NO_KEYS
            for text, rule in zip(_TEXTS, corpus.commonness, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.examples)

    def blocks(self) -> list[slice]:
        """Return the spans of examples that are worked on together."""
        return [slice(start, start + _AT_ONCE) for start in range(0, len(self), _AT_ONCE)]

    def flag(self, numbers: NDArray[np.integer]) -> Mask:
        """Return the mask in which the examples with these numbers are set."""
        mask = np.zeros(len(self), bool)
        mask[numbers] = True
        return mask

    def has_text(self) -> Mask:
        """Flag the examples that are not blank."""
        return np.logical_or(self.examples["first"], self.examples["second"])

    def ids(self, chosen: Mask | slice | NDArray[np.integer]) -> rng.Keys:
        """Return a hash of each chosen example that only its exact copies share."""
        return _ids(self.examples[chosen])

    def find(self, sorted_ids: rng.Keys) -> Mask:
        """Flag the first example that has each of these `ids`."""
        if not len(sorted_ids):
            return np.zeros(len(self), bool)
        found = np.flatnonzero(
            np.concatenate([contains(sorted_ids, self.ids(block)) for block in self.blocks()])
        )
        return self.flag(found[np.unique(self.ids(found), return_index=True)[1]])

    def keys(self, chosen: Mask) -> Iterator[rng.Keys]:
        """Yield blocks of the chosen examples' keys, as `[examples, 3]` with 0 for a common text.

        A passage of a document has its key only if all of its lines are chosen.
        """
        is_divided = np.logical_and(chosen[1:] != chosen[:-1], self.examples["position"][1:])
        divided_passages = np.unique(self.examples["second"][1:][is_divided])
        for block in self.blocks():
            keys = self._without_common(_all_keys(self.examples[block][chosen[block]]))
            keys[contains(divided_passages, keys[:, 1]), 1] = 0
            yield keys

    def fewest_keys(self, chosen: Mask) -> Iterator[rng.Keys]:
        """Yield just enough of the chosen examples' keys for `recorded_in` to know their copies."""
        for keys in self.keys(chosen):
            keys[keys[:, 0].astype(bool) & keys[:, 1].astype(bool), 2] = 0
            yield keys[keys != 0]

    def matching(self, sorted_keys: rng.Keys, even_if_common: bool = False) -> Mask:
        """Flag the examples that have one of these `keys`."""
        mask = np.zeros(len(self), bool)
        for block in self.blocks() if len(sorted_keys) else ():
            keys = _all_keys(self.examples[block])
            keys = keys if even_if_common else self._without_common(keys)
            mask[block] = contains(sorted_keys, keys).any(1)
        return mask

    def recorded_in(self, sorted_keys: rng.Keys, only_copies: bool = False) -> Mask:
        """Flag the examples that match those of which these are the `fewest_keys`.

        A short second text is no match alone. It may be a rare label, and a score without such
        examples would flatter the model. Nor is one side of a pair, with `only_copies` or where
        nearly every new pair has a known side: that is a new task, or language, for known texts.
        """
        copies = np.zeros(len(self), bool)
        partial = np.zeros(len(self), bool)
        for block in self.blocks() if len(sorted_keys) else ():
            keys = _all_keys(self.examples[block])
            is_found = contains(sorted_keys, keys)
            copies[block] = (is_found[:, 0] & is_found[:, 1]) | is_found[:, 2]
            is_found[:, 1] &= keys[:, 1] % 2 == 0
            partial[block] = (is_found & (self._without_common(keys) != 0)).any(1) & ~copies[block]
        others = len(self) - copies.sum()
        is_new_task = partial.sum() >= max(_FEWEST_IN_A_NEW_TASK, _SHARE_IN_A_NEW_TASK * others)
        if self.corpus.holds_pairs and (only_copies or is_new_task):
            return copies
        return copies | partial

    def describe(self, chosen: Mask, fate: str) -> str:
        """Return a phrase like `9 pairs FATE: a.tsv:1, a.tsv:2, a.tsv:5 and 6 more`."""
        numbers = np.flatnonzero(chosen)
        first = self.examples[numbers[:3]]
        places = [self.corpus.where(part, line) for part, line in first[["part", "line"]].tolist()]
        count = counted(len(numbers), self.corpus.example_noun)
        return f"{count} {fate}: {first_few(places, len(numbers))}"

    def _without_common(self, keys: rng.Keys) -> rng.Keys:
        """Set the keys of common texts to 0 in an `[examples, 3]` array, and return it."""
        for column, common in enumerate(self._common):
            keys[contains(common, keys[:, column]), column] = 0
        return keys

    def _find_common(self, text: str, rule: Commonness) -> Iterator[rng.Keys]:
        """Yield, in order, the keys of the `first` or `second` texts that many examples share."""
        for lowest, highest in key_ranges(2 * len(self)):
            column = self.examples[text]
            numbers = np.flatnonzero((lowest <= column) & (column <= highest))
            different = numbers[np.unique(self.ids(numbers), return_index=True)[1]]
            keys, counts = np.unique(column[different], return_counts=True)
            yield keys[counts >= np.where(keys % 2 == 1, rule.if_short, rule.if_long)]


def _ids(examples: NDArray[Any]) -> rng.Keys:
    """Return a hash of each example's texts, in their order, and of its place in its unit."""
    return rng.mix(examples["first"], examples["second"], examples["position"])


def _all_keys(examples: NDArray[Any]) -> rng.Keys:
    """Return the `example_keys` of some rows of an index."""
    return example_keys(examples["first"], examples["second"], examples["position"])


def example_keys(first: rng.Keys, second: rng.Keys, position: NDArray[Any] | int = 0) -> rng.Keys:
    """Return the `[examples, 3]` keys, of which the last is a pair's either way round."""
    whole = rng.mix(np.minimum(first, second), np.maximum(first, second), position)
    whole[(first == 0) & (second == 0)] = 0
    return np.stack((first, second, whole), 1)


def _describe(corpus: Corpus) -> Iterator[NDArray[Any]]:
    """Yield blocks of `_EXAMPLE`, with one for each example of a corpus."""
    block: list[tuple[int, ...]] = []
    for unit, examples in corpus.keyed_units():
        part, _, cells = unit[0]
        rank = rank_of(cells[0]) if corpus.is_text else 0
        characters = sum([len(cell) for row in unit for cell in row.cells])
        for position, (line, first, second) in enumerate(examples):
            block.append((first, second, rank, 0 if position else characters, position, part, line))
        if len(block) >= _ROWS_AT_ONCE:
            yield np.array(block, _EXAMPLE)
            block = []
    yield np.array(block, _EXAMPLE)
