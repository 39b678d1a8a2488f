"""Dividing a model's parts among pipeline stages, by their measured cost."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from seqmill.core.task import Batch, PipelineLayer
from seqmill.parallel.timing import time_parts
from seqmill.utils.hardware import Hardware

_PASSES = 3


def measure(
    parts: Sequence[PipelineLayer], batches: Iterable[Batch], hardware: Hardware
) -> list[float]:
    """Each part's cost. If no batch fits in memory, they are equal."""
    timing = time_parts(parts, batches, hardware, _PASSES)
    return timing.costs if timing else [1.0] * len(parts)


def partition(costs: Sequence[float], stages: int) -> list[int]:
    """How many consecutive parts each stage takes, so that the slowest is as quick as can be.

    This is PipeDream's dynamic programme for stages that are all replicated alike. The cost of a
    cut is left out: between a Transformer's blocks it is much the same everywhere.
    """
    totals = [0.0, *accumulate(costs)]
    # For each number of leading parts: the slowest stage's cost, and the stages' sizes.
    best = {end: (totals[end], [end]) for end in range(1, len(totals))}
    for stage in range(1, stages):
        best = {
            end: min(
                (max(best[cut][0], totals[end] - totals[cut]), [*best[cut][1], end - cut])
                for cut in range(stage, end)
            )
            for end in range(stage + 1, len(totals))
        }
    return best[len(costs)][1]
