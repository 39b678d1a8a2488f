"""Dividing a model's layers among pipeline stages, by their measured cost."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from seqmill.core.task import Batch, PipelineLayer
from seqmill.parallel.timing import time_layers
from seqmill.utils.hardware import Hardware

_TIMED_PASSES = 3


def measure_costs(
    layers: Sequence[PipelineLayer], micro_batches: Iterable[Batch], hardware: Hardware
) -> list[float]:
    """Time each layer on the first micro-batch that fits in memory. If none does, all are equal."""
    timing = time_layers(layers, micro_batches, hardware, _TIMED_PASSES)
    return timing.costs if timing else [1.0] * len(layers)


def partition(costs: Sequence[float], stages: int) -> list[int]:
    """Return how many consecutive layers each stage takes, so that the slowest is quickest.

    This is PipeDream's dynamic programme for stages that are all replicated alike. The cost of a
    cut is left out: between a Transformer's blocks it is much the same everywhere.
    """
    cumulative = [0.0, *accumulate(costs)]
    # `best[n]` holds the slowest stage's cost and the stages' sizes, for the first n layers.
    best = {end: (cumulative[end], [end]) for end in range(1, len(cumulative))}
    for stage in range(1, stages):
        with_new_stage = {}
        for end in range(stage + 1, len(cumulative)):
            candidates = []
            for cut in range(stage, end):
                slowest, sizes = best[cut]
                new_stage_cost = cumulative[end] - cumulative[cut]
                candidates.append((max(slowest, new_stage_cost), [*sizes, end - cut]))
            with_new_stage[end] = min(candidates)
        best = with_new_stage
    _, sizes = best[len(costs)]
    return sizes
