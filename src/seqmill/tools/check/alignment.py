"""Stretches of pairs that seem not to belong together.

A sentence and its translation are of like length. Where a line is missing from one file, lengths
stop going together, and go with those of a neighbouring line instead.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from seqmill.data.store import TokenStore

_BLOCK = 100
_SHIFTS = (0, 1, -1, 2, -2, 3, -3)
# Correlations in a block. Chance gives about 0.1, and translations 0.7 or more.
_RELATED, _UNRELATED = 0.55, 0.3
_MOST_NAMED = 5


def misalignments(name: str, store: TokenStore) -> Iterator[str]:
    if not store.corpus.holds_pairs or len(store.places) < _BLOCK:
        return
    source, target = (np.log1p(column.lengths(), dtype=np.float32) for column in store.columns)
    fits = np.stack([_correlations(source, np.roll(target, -shift)) for shift in _SHIFTS])
    if not (fits > _RELATED).any():
        yield (
            f"{name}: the lengths of sources and targets are unrelated throughout, which is usual "
            "for summaries; in translations it means that the lines do not match"
        )
        return
    shifts = np.array(_SHIFTS)[fits.argmax(0)] * (fits.max(0) > _RELATED)
    block, found = 0, []
    for apart, run in groupby(fits[0] < _UNRELATED):
        start, block = block, block + len([*run])
        shift = next(filter(None, shifts[start:block].tolist()), 0)
        # One odd block may be chance, unless a shift explains it.
        if apart and (shift or (block - start > 1 and (fits[0] > _RELATED).mean() > 0.1)):
            found.append((start, block, shift))
    for start, end, shift in found[:_MOST_NAMED]:
        first = _turning_point(source, target, start, shift) if shift else start * _BLOCK
        last = len(source) if end == fits.shape[1] else end * _BLOCK
        where = f"{abs(shift)} {'after' if shift > 0 else 'before'} their own"
        how = f"; at first the sources fit the target that is {where}" * bool(shift)
        yield (
            f"{name}: likely misaligned from about {store.where(first)} to "
            f"{store.where(last - 1)}{how}"
        )
    if more := found[_MOST_NAMED:]:
        yield f"{name}: likely misaligned in {len(more):,} more places"


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """In each whole block. One whose lengths hardly vary, as when sorted, gets no verdict."""
    a, b = (x[: len(x) // _BLOCK * _BLOCK].reshape(-1, _BLOCK) for x in (first, second))
    spreads = a.std(1), b.std(1)
    together = (a * b).mean(1) - a.mean(1) * b.mean(1)
    found = together / np.maximum(spreads[0] * spreads[1], 1e-6)
    return np.where(np.minimum(*spreads) > 0.1, found, (_RELATED + _UNRELATED) / 2)


def _turning_point(source: np.ndarray, target: np.ndarray, block: int, shift: int) -> int:
    """The row near a block's start from which the shifted targets fit better."""
    rows = np.arange(max(0, block - 1) * _BLOCK, (block + 1) * _BLOCK)
    usual = source[rows].mean() - target[rows].mean()
    own, shifted = (
        abs(source[rows] - target.take(rows + n, mode="clip") - usual) for n in (0, shift)
    )
    return int(rows[np.concatenate(([0], np.cumsum(own - shifted)))[:-1].argmin()])
