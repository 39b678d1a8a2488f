"""The plan of examples that run in lanes.

An epoch's stream is the runs of examples in a new order. Each lane is one slice of that stream,
and a batch holds the next example of every lane, in lane order. The lanes that are one example
longer come first, so the last batch of an epoch only lacks some at its end.
"""

import numpy as np
from numpy.typing import NDArray

from seqmill import keys
from seqmill.data.plan import Plan
from seqmill.data.sequences import Ids, spans
from seqmill.errors import InputError
from seqmill.recipe.schema import TrainSection


class LanePlan(Plan):
    def __init__(
        self, sizes: NDArray[np.integer], runs: Ids, section: TrainSection, seed: int
    ) -> None:
        if section.curriculum:
            raise InputError("train.curriculum sorts by length, and this task reads text in order")
        self._runs, self._section, self._seed = runs, section, seed
        fitting = section.batch_tokens and max(1, section.batch_tokens // int(sizes.max()))
        self.lanes = min(filter(None, (len(sizes), fitting, section.batch_examples)))
        shortest, longer = divmod(len(sizes), self.lanes)
        self._lengths = shortest + (np.arange(self.lanes) < longer)
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._counts, self._curriculum_pass = [int(self._lengths[0])], 0
        self._stream: tuple[int, Ids] | None = None

    def batch(self, number: int) -> Ids:
        epoch, place = divmod(number, self._counts[0])
        if self._stream is None or self._stream[0] != epoch:
            order = np.arange(len(self._runs) - 1)
            if self._section.shuffle:
                order = keys.permutation(len(order), self._seed, "runs", epoch)
            self._stream = epoch, spans(self._runs[order], np.diff(self._runs)[order])
        return self._stream[1][self._starts[place < self._lengths] + place]
