"""The slice of a training corpus that is held out to validate a run with no `data.valid`.

It is chosen by a hash of each example's first text. So it is spread through the corpus, does not
depend on the seed or on how the files were saved, and its copies are easily left out of training.
Stored runs rely on every constant here.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

from seqmill.data.corpus import Corpus, Row
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, fingerprint, read_json, write_json
from seqmill.utils.messages import log

_MAX_SHARE = 0.02  # A slice takes at most this share of the corpus's characters.
# The slice has this many characters for each example asked for, so that a thousand long documents
# are not all held out.
_CHARACTERS_PER_EXAMPLE = 500
_MIN_CHARACTERS = 2000  # A corpus whose share is smaller than this spares no slice.
_HASH_BYTES = 7


class HeldOutSlice(NamedTuple):
    """The rows that a corpus holds out, with the hashes that identify their copies."""

    hashes: list[int]  # The `hash_text` of the first cell of each unit (see `Corpus.units`).
    rows: list[Row]


EMPTY_SLICE = HeldOutSlice([], [])


class _Candidate(NamedTuple):
    """A unit that may be held out."""

    rows: list[Row]  # The first unit that has its hash.
    characters: int  # The size of all the units with that hash, since training loses them all.


def hash_text(text: str) -> int:
    """Return the 56-bit hash that decides whether an example with this first text is held out."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=_HASH_BYTES).digest())


def held_out_slice(corpus: Corpus, max_examples: int, cache: Path | None) -> HeldOutSlice:
    """Return the slice that a corpus holds out, using the `cache` folder if given."""
    path = None
    if cache is not None:
        path = cache / f"held-out-{fingerprint(corpus.fingerprint, max_examples)}.json"
    if path is not None and path.is_file():
        try:
            cached = read_json(path)
            rows = [Row(part, line, tuple(cells)) for part, line, cells in cached["rows"]]
            return HeldOutSlice(cached["marks"], rows)
        except InputError:
            log.warning("%s is damaged, and will be rebuilt", path)
    held_out = _choose_slice(corpus, max_examples)
    if path is not None:
        with atomic_write(path) as tmp_path:
            write_json(tmp_path, {"marks": held_out.hashes, "rows": held_out.rows}, indent=0)
    return held_out


def _choose_slice(corpus: Corpus, max_examples: int) -> HeldOutSlice:
    """Take the units with the lowest hashes, as many as the limits on a slice's size allow."""
    candidates, corpus_characters = _find_candidates(corpus, max_examples)
    budget = min(corpus_characters * _MAX_SHARE, max_examples * _CHARACTERS_PER_EXAMPLE)
    # One long document may be over the usual budget, if the corpus can spare it.
    first_unit_budget = 5 * corpus_characters * _MAX_SHARE
    hashes: list[int] = []
    characters = 0
    for text_hash in sorted(candidates)[:max_examples]:
        characters += candidates[text_hash].characters
        if characters > (budget if hashes else first_unit_budget):
            break
        hashes.append(text_hash)
    if not hashes or corpus_characters * _MAX_SHARE < _MIN_CHARACTERS:
        return EMPTY_SLICE
    units = [candidates[text_hash].rows for text_hash in hashes]
    units.sort(key=lambda unit: (unit[0].part, unit[0].line))
    return HeldOutSlice(hashes, [row for unit in units for row in (*unit, *corpus.gap(unit))])


def _find_candidates(corpus: Corpus, count: int) -> tuple[dict[int, _Candidate], int]:
    """Return the units with the `count` lowest hashes, by hash, and the corpus's characters.

    This takes one pass, and keeps up to twice `count` units so that it seldom has to prune them.
    """
    candidates: dict[int, _Candidate] = {}
    corpus_characters = 0
    threshold = 2 ** (8 * _HASH_BYTES)
    for unit in corpus.units():
        characters = sum(len(cell) for row in unit for cell in row.cells)
        corpus_characters += characters
        first_text = unit[0].cells[0]
        text_hash = hash_text(first_text)
        if text_hash >= threshold or not first_text.strip():
            continue
        earlier = candidates.get(text_hash, _Candidate(unit, 0))
        candidates[text_hash] = _Candidate(earlier.rows, earlier.characters + characters)
        if len(candidates) > 2 * count:
            threshold = sorted(candidates)[count]
            candidates = {key: value for key, value in candidates.items() if key < threshold}
    return candidates, corpus_characters
