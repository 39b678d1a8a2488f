"""Rows that a training corpus repeats, or shares with a validation set."""

from collections.abc import Iterator

import numpy as np

from seqmill.data.store import TokenStore
from seqmill.utils import rng
from seqmill.utils.messages import first_few

_NAMED = 3


def repeats_in(train: TokenStore, sets: dict[str, TokenStore], deduplicated: bool) -> Iterator[str]:
    """Rows are compared by their tokens. Blank ones, which part documents, do not count."""
    firsts = train.columns[0].hashes()
    others = [column.hashes() for column in train.columns[1:]]
    if train.corpus.holds_pairs and (copied := (firsts == others[0]) & (firsts != 0)).any():
        yield f"train: {_listed(train, copied, firsts)} have a target that is their source"
    whole = rng.mix(firsts, *others)
    repeated = firsts != 0
    repeated[np.unique(whole, return_index=True)[1]] = False
    if repeated.any():
        advice = "; data.deduplicate=true leaves out the examples that one corpus repeats"
        listed = _listed(train, repeated, firsts)
        yield f"train: {listed} repeat an earlier one{advice * (not deduplicated)}"
    for name, valid in sets.items():
        own = valid.columns[0].hashes()
        if (shared := (own != 0) & np.isin(own, firsts[np.isin(firsts, own)])).any():
            what = "have a source that is" if valid.corpus.holds_pairs else "are"
            yield f"{name}: {_listed(valid, shared, own)} {what} in the training data too"


def _listed(store: TokenStore, flagged: np.ndarray, hashes: rng.Keys) -> str:
    rows, total = np.flatnonzero(flagged), np.count_nonzero(hashes)
    some = first_few([store.where(row) for row in rows[:_NAMED].tolist()], len(rows))
    return f"{len(rows):,} of {total:,} texts ({len(rows) / total:.2%}; {some})"
