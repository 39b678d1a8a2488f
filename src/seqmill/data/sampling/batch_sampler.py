"""The batch sampler: which examples make batch number t, from the seed and their lengths alone.

The examples are divided once into windows, each a uniform sample of the corpus. A pass over the
data visits the windows in a new order; inside one it sorts by length with ties broken afresh,
joins slices of that order into batches, and shuffles those. A window always holds the same
lengths and slices them alike, so it always gives the same number of batches. Finding any batch is
therefore arithmetic, the length of a run is known before it starts, and the whole saved state is
the number of batches drawn.

An epoch is one pass over the data, unless `train.epoch_batches` gives it another length.
"""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sequences import Ids
from seqmill.recipe.schema import TrainSection
from seqmill.utils import rng

_WINDOW_SIZE = 2**18  # The most examples that are sorted by length together when shuffling.
# A batch is about this many slices of the length order, since a batch of a single length is a
# skewed sample of the corpus.
_SLICES_PER_BATCH = 8
# Padded to its longest example, a micro-batch may hold this many times its token limit.
_MAX_PADDING_FACTOR = 2


class BatchSampler:
    """A sampler that finds the examples of any batch from the batch's number."""

    streams = 0  # The number of streams for truncated BPTT, which only a `StreamSampler` has.

    def __init__(
        self,
        sizes: NDArray[np.integer],
        costs: NDArray[np.integer],
        section: TrainSection,
        seed: int,
        window_size: int = _WINDOW_SIZE,
    ) -> None:
        """Count the batches of a pass over the data.

        `sizes` [examples] are the token counts that `train.batch_tokens` limits. `costs`
        [examples] are those that `train.micro_tokens` limits, and order examples of equal size.
        """
        self._sizes = sizes
        self._costs = costs
        self._section = section
        self._seed = seed
        self._window_count = ceil_div(len(sizes), window_size) if section.shuffle else 1
        self._window_batches = [
            len(self._cut_into_batches(self._order_window(0, window))) - 1
            for window in range(self._window_count)
        ]
        self._pass_batches = sum(self._window_batches)
        self._loaded_window: tuple[int, int] | None = None  # Its pass, and its number.
        self._curriculum_pass_batches = 0
        if section.curriculum:
            _, bounds = self._curriculum_order
            self._curriculum_pass_batches = len(bounds) - 1

    def batches_in(self, epochs: int) -> int:
        """Return the number of batches in the first `epochs` epochs."""
        if self._section.epoch_batches:
            return epochs * self._section.epoch_batches
        curriculum_epochs = min(epochs, self._section.curriculum)
        return (
            curriculum_epochs * self._curriculum_pass_batches
            + (epochs - curriculum_epochs) * self._pass_batches
        )

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in an epoch, once any curriculum is over."""
        return self._section.epoch_batches or self._pass_batches

    def epochs_in(self, batches: int) -> float:
        """Return how many epochs the first `batches` batches make, which inverts `batches_in`."""
        if self._section.epoch_batches:
            return batches / self._section.epoch_batches
        curriculum_batches = self.batches_in(self._section.curriculum)
        if batches < curriculum_batches:
            return batches / self._curriculum_pass_batches
        return self._section.curriculum + (batches - curriculum_batches) / self._pass_batches

    def batch(self, number: int) -> Ids:
        """Return the example ids of a batch. Batches are numbered from 0 across all passes."""
        curriculum_batches = self._section.curriculum * self._curriculum_pass_batches
        if number < curriculum_batches:
            order, bounds = self._curriculum_order
            index = number % self._curriculum_pass_batches
            return order[bounds[index] : bounds[index + 1]]
        data_pass, batch_in_pass = divmod(number - curriculum_batches, self._pass_batches)
        windows = rng.permutation(self._window_count, self._seed, "windows", data_pass).tolist()
        first_batches = [0, *accumulate(self._window_batches[window] for window in windows)]
        position = bisect_right(first_batches, batch_in_pass) - 1
        self._load_window(data_pass, windows[position])
        index = int(self._batch_order[batch_in_pass - first_batches[position]])
        return self._example_order[self._bounds[index] : self._bounds[index + 1]]

    def _pass_of(self, number: int) -> int:
        """Return the pass over the data that a batch belongs to. Both are counted from 0."""
        curriculum_batches = self._section.curriculum * self._curriculum_pass_batches
        if number < curriculum_batches:
            return number // self._curriculum_pass_batches
        return self._section.curriculum + (number - curriculum_batches) // self._pass_batches

    def _load_window(self, data_pass: int, window: int) -> None:
        """Work out a window's batches and their order in one pass, unless they are loaded."""
        if self._loaded_window == (data_pass, window):
            return
        self._example_order = self._order_window(data_pass, window)
        self._bounds = self._cut_into_batches(self._example_order)
        batch_count = self._window_batches[window]
        if self._section.shuffle:
            self._batch_order = rng.permutation(batch_count, self._seed, "turns", data_pass, window)
        else:
            self._batch_order = np.arange(batch_count)
        self._loaded_window = (data_pass, window)

    def _order_window(self, data_pass: int, window: int) -> Ids:
        """Return a window's example ids, in the order in which they are cut into batches."""
        if not self._section.shuffle:
            return np.arange(len(self._sizes))
        # Each group of consecutive examples gives one to every window, from a random offset.
        group_size = self._window_count
        groups = np.arange(ceil_div(len(self._sizes), group_size))
        offsets = (rng.mix(self._seed, "deal", groups) % np.uint64(group_size)).astype(np.int64)
        ids = groups * group_size + (offsets + window) % group_size
        ids = ids[ids < len(self._sizes)]
        tie_breakers = rng.mix(self._seed, "ties", data_pass, ids)
        ids = ids[np.lexsort((tie_breakers, self._costs[ids], self._sizes[ids]))]
        slice_bounds = batch_bounds(
            self._sizes[ids],
            _slice_limit(self._section.batch_tokens),
            _slice_limit(self._section.batch_examples),
        )
        # The slices' order ignores the pass, so that the number of batches does too.
        slice_keys = rng.mix(self._seed, "slices", window, np.arange(len(slice_bounds) - 1))
        return ids[np.argsort(np.repeat(slice_keys, np.diff(slice_bounds)), kind="stable")]

    @cached_property
    def _curriculum_order(self) -> tuple[Ids, list[int]]:
        """All example ids from the shortest to the longest, and the bounds of their batches."""
        order = np.lexsort((self._costs, self._sizes))
        return order, self._cut_into_batches(order)

    def _cut_into_batches(self, order: Ids) -> list[int]:
        """Return the bounds of the batches that these example ids make, taken in order."""
        return batch_bounds(
            self._sizes[order], self._section.batch_tokens, self._section.batch_examples
        )


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide integers and round up, exactly at any size."""
    return -(-dividend // divisor)


def _slice_limit(batch_limit: int | None) -> int | None:
    """Return one slice's share of a batch's limit on tokens or examples. None is no limit."""
    return None if batch_limit is None else ceil_div(batch_limit, _SLICES_PER_BATCH)


def batch_bounds(
    sizes: NDArray[np.integer], max_tokens: int | None, max_examples: int | None
) -> list[int]:
    """Cut examples of these sizes, in order, into batches as large as the limits allow.

    Batch i is `bounds[i]:bounds[i + 1]` of the result. A batch is never empty, so an example
    over `max_tokens` makes one alone.
    """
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
    ids: Ids, costs: NDArray[np.integer], rank_count: int, max_tokens: int, min_count: int
) -> list[list[Ids]]:
    """Divide a batch among data-parallel ranks, and return each rank's micro-batches.

    Examples are assigned from the costliest down in snake order (ranks 0, 1, 1, 0, 0, ...), which
    gives the ranks similar costs. The other arguments are as in `make_micro_batches`.
    """
    ids = ids[np.argsort(-costs[ids], kind="stable")]
    position_in_cycle = np.arange(len(ids)) % (2 * rank_count)
    ranks = np.minimum(position_in_cycle, 2 * rank_count - 1 - position_in_cycle)
    return [
        make_micro_batches(ids[ranks == rank], costs, max_tokens, min_count)
        for rank in range(rank_count)
    ]


def make_micro_batches(
    ids: Ids, costs: NDArray[np.integer], max_tokens: int, min_count: int = 1
) -> list[Ids]:
    """Sort examples by cost and split them into few, even micro-batches within `max_tokens`.

    `costs` holds every example's token count, indexed by id. There are about `min_count`
    micro-batches or more, if there are that many examples.
    """
    ids = ids[np.argsort(costs[ids], kind="stable")]
    sorted_costs = costs[ids]
    bounds = batch_bounds(sorted_costs, max_tokens, None)
    count = max(len(bounds) - 1, min_count)
    if len(ids) > 0 and count > 1:
        # Filling each micro-batch to the limit could leave a tiny last one.
        even_tokens = int(sorted_costs.sum()) // count + int(sorted_costs[-1])
        if even_tokens < max_tokens:
            bounds = batch_bounds(sorted_costs, even_tokens, None)
    micro_batches: list[Ids] = []
    for start, end in pairwise(bounds):
        micro_batches += _split_to_limit_padding(ids[start:end], costs, max_tokens)
    return micro_batches


def _split_to_limit_padding(ids: Ids, costs: NDArray[np.integer], max_tokens: int) -> list[Ids]:
    """Split sorted examples further where one long one would make attention pad all the others."""
    padded_tokens = np.arange(1, len(ids) + 1) * costs[ids]
    count = max(1, int(padded_tokens.searchsorted(_MAX_PADDING_FACTOR * max_tokens, "right")))
    if count == len(ids):
        return [ids]
    return [ids[:count], *_split_to_limit_padding(ids[count:], costs, max_tokens)]
