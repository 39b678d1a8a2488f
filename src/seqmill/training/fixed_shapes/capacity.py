"""Choosing the capacity of a run's micro-batches, and filling them up to it.

A capacity follows from the planned batches alone, and never from those that a process happens to
have seen. So a resumed run has the unbroken run's shapes, and with them its rounding.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from seqmill.core.examples import Batch
from seqmill.data.sequences import Ids
from seqmill.nn.compiling import Compiler
from seqmill.nn.filled import Capacity, fill, without_targets
from seqmill.parallel.strategy import Strategy
from seqmill.training.stages import Stages

_SAMPLED_RUNS = 8
_RUN_LENGTH = 8
_MOST_SAMPLED_MICRO_BATCHES = 256
_MOST = 0.9  # The shapes suit at least this share of the batches, and of their micro-batches.
_MULTIPLES = Capacity(tokens=64, source=64, targets=16, labels=16)  # These suit a GPU's tiles.

MicroBatch = tuple[Ids, Batch]


class Shapes(NamedTuple):
    """The shapes of one stage's micro-batches in this process."""

    capacity: Capacity
    parts: int  # A batch is cut into at least this many micro-batches.
    compiler: Compiler | None
    blank: Batch  # A filled micro-batch that adds nothing to any sum or gradient.


class FixedShapes:
    """The shapes of this process's micro-batches, for each stage and each micro-batch size."""

    def __init__(self, stages: Stages, strategy: Strategy, compiles: bool) -> None:
        self.compiles = compiles
        self._stages = stages
        self._strategy = strategy
        self._shapes_of_stage = cache(self._choose)

    def of_batch(self, number: int, micro_tokens: int) -> Shapes:
        """Return the shapes of the run's batch `number`, counted from 0."""
        return self._shapes_of_stage(self._stages.stage_of(number + 1), micro_tokens)

    def _choose(self, stage: int, micro_tokens: int) -> Shapes:
        """Return the shapes that suit a sample of a stage's batches."""
        examples = self._stages.examples
        share_of = partial(
            self._strategy.local_micro_batch_ids, costs=examples.costs, micro_tokens=micro_tokens
        )
        batches = self._sample(stage)
        # A batch that is cut into one part more than the rest would be mostly filler.
        parts = max(1, math.ceil(np.quantile([len(share_of(ids)) for ids in batches], _MOST)))
        shortest = examples.batch(batches[0][[examples.costs[batches[0]].argmin()]], 0)
        # A batch may have no targets or labels at all, but a kernel needs some rows.
        needs = [Capacity(0, 0, 1, 1), Capacity.of(shortest.inputs)]
        stride = math.ceil(len(batches) * parts / _MOST_SAMPLED_MICRO_BATCHES)
        sampled = [
            (int(examples.costs[ids].sum()), Capacity.of(examples.batch(ids, key).inputs))
            for key, batch_ids in enumerate(batches[::stride])
            for ids in share_of(batch_ids, min_count=parts)
            if len(ids)
        ]
        # A rare example over `micro_tokens` would make every pass as large, whatever memory holds.
        usual_cost = np.quantile([cost for cost, _ in sampled] or [0], _MOST, method="higher")
        needs += [need for cost, need in sampled if cost <= max(micro_tokens, usual_cost)]
        largest = np.max(needs, 0)
        capacity = Capacity(*(largest + -largest % _MULTIPLES).tolist())
        compiler = Compiler() if self.compiles else None
        blank = shortest._replace(inputs=without_targets(fill(shortest.inputs, capacity, compiler)))
        return Shapes(capacity, parts, compiler, self._strategy.hardware.pin_memory(blank))

    def _sample(self, stage: int) -> list[Ids]:
        """Return batches from all over a stage's first epoch, in runs, which are quick to plan."""
        stages = self._stages
        first, end = stages.bounds[stage : stage + 2]
        count = stages.stage_runs[stage].sampler.batches_per_epoch
        if stage + 1 < len(stages.stage_runs):
            count = min(count, end - first)  # The last stage's length may change on resuming.
        starts = np.linspace(0, max(0, count - _RUN_LENGTH), _SAMPLED_RUNS, dtype=int)
        numbers = np.unique(starts[:, None] + np.arange(min(count, _RUN_LENGTH)))
        return [stages.batch(first + number) for number in numbers.tolist()]


def filled(
    ids: Ids, batch: Batch, shapes: Shapes, rebuild: Callable[[Ids], Batch] | None
) -> Iterator[MicroBatch]:
    """Yield a micro-batch filled up to its capacity.

    The rare one that is too large is halved, if `rebuild` can make its parts. Failing that it is
    left as it is, for the usual path.
    """
    if shapes.capacity.holds(batch.inputs):
        yield ids, batch._replace(inputs=fill(batch.inputs, shapes.capacity, shapes.compiler))
    elif rebuild is not None and len(ids) > 1:
        for half in np.array_split(ids, 2):
            yield from filled(half, rebuild(half), shapes, rebuild)
    else:
        yield ids, batch
