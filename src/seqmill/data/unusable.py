"""Rows that a model cannot use: counting them, and refusing data that has too many."""

from collections.abc import Mapping

import numpy as np

from seqmill.data.derived import HeldOut
from seqmill.data.seen.history import current_history
from seqmill.data.seen.index import Mask
from seqmill.data.splits import NothingHeldOutError
from seqmill.data.store import TokenStore
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log

# A model whose positions have no bound scores validation examples of up to this many tokens whole,
# however short those of its training were.
LONGEST_SCORED = 4096
_MOST_LEFT_OUT = 0.25  # A run is refused if a training corpus would lose more than this share.
_FEW_ROWS = 3  # A warning names this many rows, so it tells the whole of a loss no larger.


def report_rows(store: TokenStore, problems: Mapping[str, Mask]) -> dict[str, int]:
    """Warn once of each problem, and return the number of rows that have it.

    A problem comes with a mask of the rows, or of `[columns, rows]`.
    """
    counts = {}
    for problem, flagged in problems.items():
        if flagged.any():
            counts[problem] = int(np.atleast_2d(flagged).any(0).sum())
            log.warning(f"{store.corpus.key}: {store.describe(flagged, problem)}")
    return counts


def corpus_rows(store: TokenStore) -> list[slice]:
    """Return the span of each member corpus's rows."""
    starts = list(store.starts().values())
    return list(map(slice, starts, [*starts[1:], len(store.places)]))


def refuse_large_loss(store: TokenStore, left_out: Mask, reason: str, advice: str) -> None:
    """Raise if a new run would leave out much of any training corpus, for one reason."""
    if current_history().is_resuming:
        return
    for rows in corpus_rows(store):
        total = rows.stop - rows.start
        if left_out[rows].sum() > max(_FEW_ROWS, _MOST_LEFT_OUT * total):
            flagged = np.zeros_like(left_out)
            flagged[rows] = left_out[rows]
            lost = store.describe(flagged, f"of {total:,} {reason}")
            raise InputError(f"{store.corpus.key} would lose {lost}. {advice}")


def refuse_overlong_validation(store: TokenStore, too_long: Mask, limit: str, advice: str) -> None:
    """Raise unless a validation set may do without these rows, which the model cannot read whole.

    A slice may, being a sample of data from which training loses such rows too. So may the
    `data.valid` of a run that has begun with it. The mask is of rows, or of `[columns, rows]`.
    """
    if not too_long.any():
        return
    key = store.corpus.key
    if not isinstance(store.corpus, HeldOut) and not current_history().is_resuming:
        rows = store.describe(too_long, f"over {limit}")
        raise InputError(f"{key} has {rows}. A score is of whole examples, so {advice}")
    if np.atleast_2d(too_long).any(0).all():
        raise NothingHeldOutError(f"{key}: every example is over {limit}")
