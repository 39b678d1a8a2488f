"""The plan of several corpora, each of which has a given share of the examples.

An epoch has as many slots as the corpora have examples. A corpus is sorted by length, and its
slots are spread evenly along that order and move on with each epoch. So a small corpus is repeated
evenly, a large one is seen whole over several epochs, and a slot's length hardly changes, which
lets the plain plan deal slots as it would examples.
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
    def __init__(
        self,
        sizes: NDArray[np.integer],
        costs: NDArray[np.integer],
        section: TrainSection,
        seed: int,
        mixture: Mixture,
    ) -> None:
        self._firsts, self._slots = mixture
        self._examples, self._first_slots = np.diff(self._firsts), np.cumsum([0, *self._slots])
        self._sorted = np.empty(len(sizes), np.min_scalar_type(len(sizes)))
        longest = []
        for (a, b), slots in zip(pairwise(self._firsts), self._slots, strict=True):
            ties = rng.mix(seed, "mixture", np.arange(a, b))
            self._sorted[a:b] = a + np.lexsort((ties, costs[a:b], sizes[a:b]))
            longest.append(self._sorted[a + (np.arange(1, slots + 1) * (b - a) - 1) // slots])
        each = np.concatenate(longest)
        super().__init__(sizes[each], costs[each], section, seed)

    def batch(self, number: int) -> Ids:
        slots = super().batch(number)
        corpus = self._first_slots.searchsorted(slots, "right") - 1
        examples, own = self._examples[corpus], self._slots[corpus]
        shift = self.pass_of(number) * own % examples
        places = ((slots - self._first_slots[corpus]) * examples + shift) // own
        return self._sorted[self._firsts[corpus] + places].astype(np.int64)
