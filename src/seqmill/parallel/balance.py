"""Dividing a model's parts among pipeline stages, by their measured cost."""

import time
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from seqmill.hardware import Hardware, is_out_of_memory
from seqmill.tasks.base import Batch, Carry, Part

_REPEATS = 3


def measure(parts: Sequence[Part], batches: Iterable[Batch], hardware: Hardware) -> list[float]:
    """Each part's cost on the first batch that fits in memory; if none does, equal costs."""
    for batch in batches:
        try:
            return _seconds(parts, batch, hardware)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return [1.0] * len(parts)


def _seconds(parts: Sequence[Part], batch: Batch, hardware: Hardware) -> list[float]:
    """Forward and backward, with one part on the device at a time. No `.grad` is touched."""
    inputs, seconds = hardware.send(batch.inputs), []
    carry: Carry = ()
    for part in parts:
        weights = [p for module in part.modules for p in module.to(hardware.device).parameters()]
        wanted = [x for x in (*carry, *weights) if x.requires_grad]
        timings = []
        for _ in range(_REPEATS):
            started = _clock(hardware)
            with hardware.autocast():
                result = part.run(carry, inputs)
            outputs: list[Tensor] = list(result.values() if isinstance(result, dict) else result)
            if ends := [x for x in outputs if x.requires_grad]:
                torch.autograd.grad(ends, wanted, [*map(torch.ones_like, ends)], allow_unused=True)
            timings.append(_clock(hardware) - started)
        seconds.append(min(timings))
        carry = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in outputs)
        for module in part.modules:
            module.cpu()
    return seconds


def _clock(hardware: Hardware) -> float:
    if hardware.device.type == "cuda":
        torch.cuda.synchronize(hardware.device)
    return time.perf_counter()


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
