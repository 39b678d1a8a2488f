"""The plan: which examples make batch number t, from the seed and the examples' lengths alone.

The examples are dealt once into windows, each a uniform sample of the corpus. A pass over the
data visits the windows in a new order; inside one it sorts by length with ties broken afresh,
joins slices of that order into batches, and shuffles those. A window always holds the same
lengths and slices them alike, so it always gives the same number of batches. Finding any batch is
therefore arithmetic, the length of a run is known before it starts, and the whole saved state is
the number of batches drawn.
"""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sequences import Ids
from seqmill.recipe.schema import TrainSection
from seqmill.utils import rng

WINDOW = 2**18
# A batch is about this many slices of the length order, since one of a single length is a skewed
# sample of the corpus.
_SLICES = 8
_MOST_PADDED = 2  # A micro-batch's examples times its longest, in multiples of its limit.


class BatchSampler:
    """`sizes` are what `batch_tokens` counts. `costs` order the examples of equal size."""

    streams = 0  # How many a `LanePlan` has.

    def __init__(
        self,
        sizes: NDArray[np.integer],
        costs: NDArray[np.integer],
        section: TrainSection,
        seed: int,
        window: int = WINDOW,
    ) -> None:
        self._sizes, self._costs, self._section, self._seed = sizes, costs, section, seed
        self._windows = -(-len(sizes) // window) if section.shuffle else 1
        self._counts = [len(self._cut(self._ordered(0, n))) - 1 for n in range(self._windows)]
        self._held: tuple[int, int] | None = None
        self._curriculum_pass = len(self._by_length[1]) - 1 if section.curriculum else 0

    def batches_in(self, epochs: int) -> int:
        """How many batches the first `epochs` epochs hold."""
        if self._section.epoch_batches:
            return epochs * self._section.epoch_batches
        early = min(epochs, self._section.curriculum)
        return early * self._curriculum_pass + (epochs - early) * sum(self._counts)

    @property
    def epoch(self) -> int:
        """How many batches an epoch holds, once any curriculum is over."""
        return self._section.epoch_batches or sum(self._counts)

    def epochs_in(self, batches: int) -> float:
        """The inverse of `batches_in`."""
        if self._section.epoch_batches:
            return batches / self._section.epoch_batches
        early = self.batches_in(self._section.curriculum)
        if batches < early:
            return batches / self._curriculum_pass
        return self._section.curriculum + (batches - early) / sum(self._counts)

    def batch(self, number: int) -> Ids:
        """The examples of a batch, counted from 0 over all passes."""
        early = self._section.curriculum * self._curriculum_pass
        if number < early:
            order, cuts = self._by_length
            place = number % self._curriculum_pass
            return order[cuts[place] : cuts[place + 1]]
        epoch, place = divmod(number - early, sum(self._counts))
        windows = rng.permutation(self._windows, self._seed, "windows", epoch).tolist()
        starts = [0, *accumulate(self._counts[window] for window in windows)]
        turn = bisect_right(starts, place) - 1
        self._hold(epoch, windows[turn])
        place = int(self._turns[place - starts[turn]])
        return self._order[self._cuts[place] : self._cuts[place + 1]]

    def pass_of(self, number: int) -> int:
        """The pass over the data that a batch belongs to. Both are counted from 0."""
        early = self._section.curriculum * self._curriculum_pass
        if number < early:
            return number // self._curriculum_pass
        return self._section.curriculum + (number - early) // sum(self._counts)

    def _hold(self, epoch: int, window: int) -> None:
        if self._held != (epoch, window):
            self._order = self._ordered(epoch, window)
            self._cuts = self._cut(self._order)
            self._turns = np.arange(self._counts[window])
            if self._section.shuffle:
                self._turns = rng.permutation(len(self._turns), self._seed, "turns", epoch, window)
            self._held = (epoch, window)

    def _ordered(self, epoch: int, window: int) -> Ids:
        """A window's examples, in the order in which they are cut into batches."""
        if not self._section.shuffle:
            return np.arange(len(self._sizes))
        # Each run of consecutive examples gives one to every window, from a random start.
        runs = np.arange(-(-len(self._sizes) // self._windows))
        start = (rng.mix(self._seed, "deal", runs) % np.uint64(self._windows)).astype(np.int64)
        ids = runs * self._windows + (start + window) % self._windows
        ids = ids[ids < len(self._sizes)]
        ties = rng.mix(self._seed, "ties", epoch, ids)
        ids = ids[np.lexsort((ties, self._costs[ids], self._sizes[ids]))]
        limits = (self._section.batch_tokens, self._section.batch_examples)
        bounds = batch_bounds(
            self._sizes[ids], *(limit and -(-limit // _SLICES) for limit in limits)
        )
        ranks = rng.mix(self._seed, "slices", window, np.arange(len(bounds) - 1))
        return ids[np.argsort(np.repeat(ranks, np.diff(bounds)), kind="stable")]

    @cached_property
    def _by_length(self) -> tuple[Ids, list[int]]:
        order = np.lexsort((self._costs, self._sizes))
        return order, self._cut(order)

    def _cut(self, order: Ids) -> list[int]:
        return batch_bounds(
            self._sizes[order], self._section.batch_tokens, self._section.batch_examples
        )


def batch_bounds(
    sizes: NDArray[np.integer], max_tokens: int | None, max_examples: int | None
) -> list[int]:
    """The bounds of consecutive runs, each as long as the limits allow, and never empty."""
    totals = np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))
    bounds = [0]
    while (start := bounds[-1]) < len(sizes):
        end = len(sizes)
        if max_tokens is not None:
            end = int(totals.searchsorted(totals[start] + max_tokens, "right")) - 1
        if max_examples is not None:
            end = min(end, start + max_examples)
        bounds.append(max(end, start + 1))
    return bounds


def shard_across_ranks(
    ids: Ids, costs: NDArray[np.integer], shares: int, max_tokens: int, least: int
) -> list[list[Ids]]:
    """Each share's micro-batches: about `least` or more, if it has that many examples.

    Dealing there and back, from the costliest example down, gives the shares like costs.
    """
    ids = ids[np.argsort(-costs[ids], kind="stable")]
    turn = np.arange(len(ids)) % (2 * shares)
    owners = np.minimum(turn, 2 * shares - 1 - turn)
    hands = [ids[owners == share] for share in range(shares)]
    return [make_micro_batches(hand, costs, max_tokens, least) for hand in hands]


def make_micro_batches(
    ids: Ids, costs: NDArray[np.integer], max_tokens: int, least: int = 1
) -> list[Ids]:
    """Sort examples by cost and part them into few micro-batches, of even size."""
    ids = ids[np.argsort(costs[ids], kind="stable")]
    sizes = costs[ids]
    bounds = batch_bounds(sizes, max_tokens, None)
    if len(ids) and (count := max(len(bounds) - 1, least)) > 1:
        even = int(sizes.sum()) // count + int(sizes[-1])
        if even < max_tokens:
            bounds = batch_bounds(sizes, even, None)
    return [part for a, b in pairwise(bounds) for part in _alike(ids[a:b], costs, max_tokens)]


def _alike(ids: Ids, costs: NDArray[np.integer], max_tokens: int) -> list[Ids]:
    """Part sorted examples further where one long one would make attention pad all the rest."""
    padded = np.arange(1, len(ids) + 1) * costs[ids]
    count = max(1, int(padded.searchsorted(_MOST_PADDED * max_tokens, "right")))
    return [ids] if count == len(ids) else [ids[:count], *_alike(ids[count:], costs, max_tokens)]
