"""The batch sampler for truncated BPTT, where each row of a batch continues one stream of text.

A run is a range of examples that must follow one another. Each epoch puts the runs in a new
order, and each stream is one slice of that order. A batch holds the next example of every stream,
in stream order. The streams that are one example longer come first, so the last batch of an epoch
only lacks some at its end.

In a mixture, each corpus is read pass after pass, each with its runs in a new order, and an epoch
takes up the corpus's share of examples where the last one left off.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sampling.batch_sampler import BatchSampler, ceil_div
from seqmill.data.sampling.mixture import Mixture
from seqmill.data.sequences import Ids, spans
from seqmill.recipe.schema import TrainSection
from seqmill.utils import rng
from seqmill.utils.errors import InputError


class StreamSampler(BatchSampler):
    """A sampler whose batches hold the next example of each of `streams` parallel streams."""

    def __init__(
        self,
        sizes: NDArray[np.integer],
        run_bounds: Ids,
        section: TrainSection,
        seed: int,
        mixture: Mixture | None = None,
    ) -> None:
        """Make as many streams as fit in a batch.

        `sizes` [examples] are token counts. Run i has the examples from `run_bounds[i]` up to
        `run_bounds[i + 1]`.
        """
        if section.curriculum:
            raise InputError("train.curriculum sorts by length, and this task reads text in order")
        self._run_bounds = run_bounds
        self._section = section
        self._seed = seed
        self._mixture = mixture
        epoch_examples = len(sizes) if mixture is None else int(mixture.slots.sum())
        self.streams = epoch_examples
        if section.batch_tokens:
            self.streams = min(self.streams, max(1, section.batch_tokens // int(sizes.max())))
        if section.batch_examples:
            self.streams = min(self.streams, section.batch_examples)
        shortest_length, longer_streams = divmod(epoch_examples, self.streams)
        self._stream_lengths = shortest_length + (np.arange(self.streams) < longer_streams)
        self._stream_starts = np.cumsum(self._stream_lengths) - self._stream_lengths
        self._pass_batches = int(self._stream_lengths[0])
        self._curriculum_pass_batches = 0
        self._loaded_epoch: int | None = None

    def batch(self, number: int) -> Ids:
        """Return the id of the next example of each stream that has not yet ended."""
        epoch, step = divmod(number, self._pass_batches)
        if self._loaded_epoch != epoch:
            self._example_order = self._order_epoch(epoch)
            self._loaded_epoch = epoch
        unfinished = step < self._stream_lengths
        return self._example_order[self._stream_starts[unfinished] + step]

    def _order_epoch(self, epoch: int) -> Ids:
        """Return the example ids of an epoch, which are all its streams end to end."""
        if self._mixture is None:
            starts = self._run_bounds[:-1]
            lengths = np.diff(self._run_bounds)
        else:
            runs = self._draw_mixture_runs(self._mixture, epoch)
            starts, lengths = map(np.concatenate, zip(*runs, strict=True))
        if self._section.shuffle:
            order = rng.permutation(len(starts), self._seed, "runs", epoch)
        else:
            order = np.arange(len(starts))
        return spans(starts[order], lengths[order])

    def _draw_mixture_runs(self, mixture: Mixture, epoch: int) -> Iterator[tuple[Ids, Ids]]:
        """Yield the first example ids and the lengths of the runs that an epoch draws.

        There is one item for each pass over each corpus. Runs are cut where the epoch's share of
        a corpus begins and ends.
        """
        corpora = pairwise(mixture.bounds.tolist())
        for (start, end), slots in zip(corpora, mixture.slots.tolist(), strict=True):
            corpus_size = end - start
            run_bounds = np.unique(self._run_bounds.clip(start, end))
            # Positions count examples along the corpus's endless sequence of passes.
            epoch_start = epoch * slots
            epoch_end = epoch_start + slots
            for data_pass in range(epoch_start // corpus_size, ceil_div(epoch_end, corpus_size)):
                run_count = len(run_bounds) - 1
                order = rng.permutation(run_count, self._seed, "mixture", start, data_pass)
                positions = data_pass * corpus_size + np.cumsum([0, *np.diff(run_bounds)[order]])
                clipped = positions.clip(epoch_start, epoch_end)
                run_starts = run_bounds[order] + (clipped - positions)[:-1]
                run_lengths = np.diff(clipped)
                in_epoch = run_lengths > 0
                yield run_starts[in_epoch], run_lengths[in_epoch]
