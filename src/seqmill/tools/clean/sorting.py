"""The two passes over a corpus: one learns from it, and the other gives each pair its verdict."""

import re
from array import array
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import regex

from seqmill.data.corpus import Corpus, Row, in_blocks
from seqmill.data.faults.garbled import is_garbled
from seqmill.data.faults.repeats import flag_repeats
from seqmill.data.faults.shifts import describe_stretches, find_stretches
from seqmill.data.matching import text_key
from seqmill.data.seen.index import contains
from seqmill.tools.clean.judge import Judge, settle_doubts
from seqmill.tools.clean.sample import Sample, as_judged
from seqmill.utils import rng

_CHARACTERS_AT_ONCE = 2**18
_ROWS_AT_ONCE = 2**12
_has_word = regex.compile(r"[\p{L}\p{N}\p{Sc}\p{So}]").search  # `€` and emoji stand for words.
_gaps_before_words = re.compile(r"\s\w").findall
# The first pass settles these reasons, which it stores by their place here.
_PLAIN_REASONS = ("", "empty", "garbled", "duplicate")
_UNSETTLED, _EMPTY, _GARBLED, _DUPLICATE = range(len(_PLAIN_REASONS))


class Verdicts(NamedTuple):
    """A row, with the reason to reject each of its targets, which is "" for one that is kept."""

    row: Row
    reasons: list[str]


class Sorter:
    """A corpus that has been read once and learnt from. It holds a few bytes for each pair."""

    def __init__(self, corpus: Corpus, salt: int, earlier_keys: rng.Keys) -> None:
        """Read a corpus, whose pairs repeat those of earlier ones only if their `salt` is equal."""
        self._corpus = corpus
        sample, keys, faults = Sample(), array("Q"), bytearray()
        layout = array("I")  # Each pair has its two lengths, its part and its line.
        for row in corpus:
            source, *targets = row.cells
            source_key = _key_with_spacing(source)
            for target in targets:
                target_key = _key_with_spacing(target)
                fault = _plain_fault(source, target) if source_key and target_key else _EMPTY
                key = 0 if fault else (3 * source_key + target_key) % 2**64
                if not fault and sample.wants(key):
                    sample.add(key, len(keys), as_judged(source, target))
                keys.append(key and key ^ salt)
                faults.append(fault)
                layout.extend((len(source), len(target), row.part, row.line))
        self.keys = np.frombuffer(keys, np.uint64)  # A pair with a plain fault has 0.
        self._faults = np.frombuffer(faults, np.uint8)
        self._faults[flag_repeats(self.keys) | contains(earlier_keys, self.keys)] = _DUPLICATE
        self.notes = self._describe_shifts(np.frombuffer(layout, np.uintc).reshape(-1, 4))
        pairs = sample.pairs()
        self._judge = Judge(list(pairs.values()))
        self._sample_reasons = dict(zip(pairs, self._judge.reasons.tolist(), strict=True))
        self.notes += self._judge.notes

    def __iter__(self) -> Iterator[Verdicts]:
        """Read the corpus again, and yield each row with its verdicts, in order."""
        numbers = count()
        for rows in in_blocks(self._corpus, _ROWS_AT_ONCE, _CHARACTERS_AT_ONCE):
            pairs = [(row.cells[0], target) for row in rows for target in row.cells[1:]]
            known = [self._known_reason(next(numbers)) for _ in pairs]
            unknown = [as_judged(*x) for x, y in zip(pairs, known, strict=True) if y is None]
            found = iter(self._judge.judge(unknown).tolist() if unknown else ())
            reasons = iter(settle_doubts([next(found) if x is None else x for x in known]))
            for row in rows:
                yield Verdicts(row, list(islice(reasons, len(row.cells) - 1)))

    def _known_reason(self, number: int) -> str | None:
        """Return the verdict on a pair if the first pass or the sample has settled it."""
        # A file that has grown is refused only once it has been read to its end.
        fault = self._faults[number] if number < len(self._faults) else _EMPTY
        return _PLAIN_REASONS[fault] or self._sample_reasons.get(number)

    def _describe_shifts(self, layout: np.ndarray) -> list[str]:
        """Return a note on each long stretch whose pairs a lost or an added line has spoilt."""
        stretches = [x for x in find_stretches(layout[:, 0], layout[:, 1]) or () if x.shift]
        notes = list(
            describe_stretches(stretches, lambda row: self._corpus.where(*layout[row, 2:].tolist()))
        )
        return [f"{note}; mending the files there would save those pairs" for note in notes]


def _key_with_spacing(text: str) -> int:
    """Return a text's key, or 0 if it is blank. A copy that has lost its spaces has another.

    Otherwise such a copy could be kept, and the sound pair rejected as its duplicate.
    """
    key = text_key(text)
    return key and key + 2 * len(_gaps_before_words(text.lstrip()))


def _plain_fault(source: str, target: str) -> int:
    """Return the fault of a pair that is not blank, if it takes no learning to see it."""
    if (_has_word(source) is None) != (_has_word(target) is None):
        return _EMPTY  # A dash or some dots stand for the missing text.
    return _GARBLED if is_garbled(source) or is_garbled(target) else _UNSETTLED
