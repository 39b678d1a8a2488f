"""The batch sampler for a weighted mixture of corpora.

An epoch has as many slots as the corpora have examples. A corpus is sorted by length, and its
slots are spread evenly along that order and move on with each epoch. So a small corpus is repeated
evenly, a large one is seen whole over several epochs, and a slot's length hardly changes, which
lets the plain `BatchSampler` batch slots as it would examples.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sampling.batch_sampler import BatchSampler
from seqmill.data.sampling.mixture import Mixture
from seqmill.data.sequences import Ids
from seqmill.recipe.schema import TrainSection
from seqmill.utils import rng


class MixtureSampler(BatchSampler):
    """A sampler that batches a mixture's slots, and fills each from its corpus in every pass."""

    def __init__(
        self,
        sizes: NDArray[np.integer],
        costs: NDArray[np.integer],
        section: TrainSection,
        seed: int,
        mixture: Mixture,
    ) -> None:
        self._mixture = mixture
        self._example_counts = np.diff(mixture.bounds)
        self._first_slots = np.cumsum([0, *mixture.slots])
        # Each corpus's ids are sorted by length, and kept in the smallest dtype to save memory.
        self._sorted_ids = np.empty(len(sizes), np.min_scalar_type(len(sizes)))
        longest_by_corpus = []
        for (start, end), slots in zip(pairwise(mixture.bounds), mixture.slots, strict=True):
            tie_breakers = rng.mix(seed, "mixture", np.arange(start, end))
            sort_keys = (tie_breakers, costs[start:end], sizes[start:end])
            self._sorted_ids[start:end] = start + np.lexsort(sort_keys)
            longest_by_corpus.append(
                self._sorted_ids[start + (np.arange(1, slots + 1) * (end - start) - 1) // slots]
            )
        # A slot counts as the longest example that can fill it, so no batch exceeds its limit.
        longest = np.concatenate(longest_by_corpus)
        super().__init__(sizes[longest], costs[longest], section, seed)

    def batch(self, number: int) -> Ids:
        """Return the ids of the examples that fill this batch's slots in its pass."""
        slots = super().batch(number)
        corpora = self._first_slots.searchsorted(slots, "right") - 1
        example_counts = self._example_counts[corpora]
        slot_counts = self._mixture.slots[corpora]
        slots_in_corpus = slots - self._first_slots[corpora]
        shifts = self._pass_of(number) * slot_counts % example_counts
        positions = (slots_in_corpus * example_counts + shifts) // slot_counts
        return self._sorted_ids[self._mixture.bounds[corpora] + positions].astype(np.int64)
