"""The plan of examples that run in lanes.

An epoch's stream is the runs of examples in a new order. Each lane is one slice of that stream,
and a batch holds the next example of every lane, in lane order. The lanes that are one example
longer come first, so the last batch of an epoch only lacks some at its end.

In a mixture, each corpus is read pass after pass, each with its runs in a new order, and an epoch
takes up the corpus's share of examples where the last one left off.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sampling.batch_sampler import BatchSampler
from seqmill.data.sampling.mixture import Mixture
from seqmill.data.sequences import Ids, spans
from seqmill.recipe.schema import TrainSection
from seqmill.utils import rng
from seqmill.utils.errors import InputError


class StreamSampler(BatchSampler):
    def __init__(
        self,
        sizes: NDArray[np.integer],
        runs: Ids,
        section: TrainSection,
        seed: int,
        mixture: Mixture | None = None,
    ) -> None:
        if section.curriculum:
            raise InputError("train.curriculum sorts by length, and this task reads text in order")
        self._runs, self._section, self._seed, self._mixture = runs, section, seed, mixture
        total = int(mixture.slots.sum()) if mixture else len(sizes)
        fitting = section.batch_tokens and max(1, section.batch_tokens // int(sizes.max()))
        self.streams = min(filter(None, (total, fitting, section.batch_examples)))
        shortest, longer = divmod(total, self.streams)
        self._lengths = shortest + (np.arange(self.streams) < longer)
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._counts, self._curriculum_pass = [int(self._lengths[0])], 0
        self._stream: tuple[int, Ids] | None = None

    def batch(self, number: int) -> Ids:
        epoch, place = divmod(number, self._counts[0])
        if self._stream is None or self._stream[0] != epoch:
            starts, lengths = map(np.concatenate, zip(*self._runs_in(epoch), strict=True))
            order = np.arange(len(starts))
            if self._section.shuffle:
                order = rng.permutation(len(order), self._seed, "runs", epoch)
            self._stream = epoch, spans(starts[order], lengths[order])
        return self._stream[1][self._starts[place < self._lengths] + place]

    def _runs_in(self, epoch: int) -> Iterator[tuple[Ids, Ids]]:
        """The first examples and the lengths of some runs, or of parts of them."""
        if self._mixture is None:
            yield self._runs[:-1], np.diff(self._runs)
            return
        corpora = pairwise(self._mixture.firsts.tolist())
        for (a, b), slots in zip(corpora, self._mixture.slots.tolist(), strict=True):
            bounds = np.unique(self._runs.clip(a, b))
            begin, end = epoch * slots, (epoch + 1) * slots  # In the corpus's endless stream.
            for turn in range(begin // (b - a), -(-end // (b - a))):
                order = rng.permutation(len(bounds) - 1, self._seed, "mixture", a, turn)
                # Where this pass's runs begin in that stream, and the same cut to the epoch.
                places = turn * (b - a) + np.cumsum([0, *np.diff(bounds)[order]])
                within = places.clip(begin, end)
                kept = np.diff(within) > 0
                yield (bounds[order] + (within - places)[:-1])[kept], np.diff(within)[kept]
