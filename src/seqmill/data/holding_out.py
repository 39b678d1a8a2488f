"""The slice of a training corpus that validates a run which has no `data.valid`.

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

_MOST_SHARE = 0.02
_CHARACTERS_FOR_EACH = 500  # So that a thousand long documents are not all held.
_LEAST_CHARACTERS = 2000


class Slice(NamedTuple):
    marks: list[int]
    rows: list[Row]


NOTHING = Slice([], [])


def mark_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def slice_of(corpus: Corpus, most: int, cache: Path | None) -> Slice:
    path = cache and cache / f"held-out-{fingerprint(corpus.fingerprint, most)}.json"
    if path and path.is_file():
        try:
            kept = read_json(path)
            return Slice(kept["marks"], [Row(a, b, tuple(cells)) for a, b, cells in kept["rows"]])
        except InputError:
            log.warning("%s is damaged, and will be rebuilt", path)
    found = _choose(corpus, most)
    if path:
        with atomic_write(path) as tmp_path:
            write_json(tmp_path, found._asdict(), indent=0)
    return found


def _choose(corpus: Corpus, most: int) -> Slice:
    """One pass, which keeps only the lowest marks. A repeated unit costs all its characters."""
    lowest: dict[int, tuple[list[Row], int]] = {}
    total, bar = 0, 2**56
    for unit in corpus.units():
        size = sum(len(cell) for row in unit for cell in row.cells)
        total += size
        if (mark := mark_of(unit[0].cells[0])) < bar and unit[0].cells[0].strip():
            first, before = lowest.get(mark, (unit, 0))
            lowest[mark] = first, before + size
            if len(lowest) > 2 * most:
                bar = sorted(lowest)[most]
                lowest = {mark: item for mark, item in lowest.items() if mark < bar}
    room, used, marks = min(total * _MOST_SHARE, most * _CHARACTERS_FOR_EACH), 0, list[int]()
    for mark in sorted(lowest)[:most]:
        # One long document may be over the usual room, if the corpus can spare it.
        if (used := used + lowest[mark][1]) > (room if marks else 5 * total * _MOST_SHARE):
            break
        marks.append(mark)
    if not marks or total * _MOST_SHARE < _LEAST_CHARACTERS:
        return NOTHING
    units = sorted((lowest[mark][0] for mark in marks), key=lambda unit: unit[0][:2])
    return Slice(marks, [row for unit in units for row in (*unit, *corpus.gap(unit))])
