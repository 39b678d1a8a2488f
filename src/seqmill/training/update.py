"""One update: its gradient, through any shortage of memory or range, and then its step.

Whatever could differ between processes is collected from all before any of them acts on it.
"""

import math
import time
from typing import NamedTuple

import numpy as np
import torch

from seqmill.parallel.strategy import Strategy, Sums
from seqmill.training.prefetch import LocalBatch, Prefetcher
from seqmill.training.state import TrainState
from seqmill.utils.errors import GroupError, TrainingError
from seqmill.utils.hardware import is_out_of_memory
from seqmill.utils.messages import log
from seqmill.utils.stopwatch import doing

MAX_SKIPS_IN_A_ROW = 10
SCALE_GROWTH_STEPS = 2000
_MAX_SCALE = 2.0**24


class MemoryRestart(GroupError):  # noqa: N818
    """A divided model ran out of memory part-way through a pass that others were waiting on."""

    def __init__(self, step: int, micro_tokens: int) -> None:
        super().__init__(step, micro_tokens)
        self.step, self.micro_tokens = step, micro_tokens

    def __str__(self) -> str:
        return (
            f"update {self.step} ran out of memory, and will be redone with "
            f"train.micro_tokens={self.micro_tokens} when the run resumes"
        )


class Gradient(NamedTuple):
    """What is known of the gradient that the strategy now holds. All is over all processes."""

    work: LocalBatch
    sums: dict[str, float]
    counts: dict[str, int]
    norm: float  # Of the objective's own gradient.
    scale: float  # The strategy holds this multiple of it.
    finite: bool


def update(
    state: TrainState, prefetcher: Prefetcher, strategy: Strategy, clip: float, norms: bool = False
) -> bool:
    """Draw the next batch and learn from it, phase by phase. False if nothing was learnt.

    A gradient that is not finite ends the update, and earlier phases stay made.
    """
    started, interval, made = time.perf_counter(), state.interval, list[Gradient]()
    rate = prefetcher.stages.rate(state.step + 1) * state.plateau.factor
    for strategy.phase in range(len(strategy.phases)):  # noqa: B020
        if not (gradient := find_gradient(state, prefetcher, strategy)).finite:
            _skip(state, partly=bool(made))
            break
        if norms:
            each = sorted(strategy.gradients().items())
            interval.norms |= {n: float(x.fetch().norm()) / gradient.scale for n, x in each}
        factor = (clip / gradient.norm if 0 < clip < gradient.norm else 1.0) / gradient.scale
        with doing("optimiser"):
            strategy.step(state.step + 1, rate, factor)
        made.append(gradient)
    else:
        state.skipped_in_a_row = 0
    state.batches += 1
    if made:
        state.step += 1
        for gradient in made:
            interval.tally.add(gradient.sums, gradient.counts)
        interval.updates, interval.rate = interval.updates + 1, rate
        interval.clipped += any(0 < clip < gradient.norm for gradient in made)
        interval.norm_sum += math.hypot(*(gradient.norm for gradient in made))
        interval.tokens += int(prefetcher.examples.sizes[gradient.work.ids].sum())
        interval.examples += len(gradient.work.ids)
    interval.seconds += time.perf_counter() - started
    return bool(made)


def _skip(state: TrainState, partly: bool) -> None:
    state.skipped_in_a_row += 1
    state.interval.skipped += 1
    if state.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise TrainingError(
            f"update {state.step + 1}: the gradient was not finite for {MAX_SKIPS_IN_A_ROW} "
            "batches in a row; try a lower optim.lr or a longer optim.warmup"
        )
    what = "its remaining phases" if partly else "its batch"
    log.warning("update %d: the gradient is not finite; skipping %s", state.step + 1, what)


def find_gradient(state: TrainState, prefetcher: Prefetcher, strategy: Strategy) -> Gradient:
    """The gradient of the next batch, in the strategy's present phase.

    In fp16, an overflow halves the loss scale and the same batch is tried again, so that which
    examples are learnt from does not depend on rounding.
    """
    if strategy.hardware.precision != "fp16":
        return _attempt(state, prefetcher, strategy, 1.0)
    if state.steps_at_scale >= SCALE_GROWTH_STEPS:
        state.loss_scale, state.steps_at_scale = min(2 * state.loss_scale, _MAX_SCALE), 0
    scale = state.loss_scale
    while not (gradient := _attempt(state, prefetcher, strategy, scale)).finite:
        if scale <= 1 or not all(map(math.isfinite, gradient.sums.values())):
            return gradient  # The scale is not to blame, and stays as it was.
        scale /= 2
        state.interval.overflows += 1
    state.steps_at_scale = state.steps_at_scale + 1 if scale == state.loss_scale else 1
    state.loss_scale = scale
    return gradient


def _attempt(
    state: TrainState, prefetcher: Prefetcher, strategy: Strategy, scale: float
) -> Gradient:
    group, micro_tokens = strategy.group, state.micro_tokens
    with doing("data"):
        work = prefetcher.get(state.batches, micro_tokens)
    totals = group.all_gather_floats(list(work.counts.values())).sum(0)
    counts = {name: int(total) for name, total in zip(work.counts, totals, strict=True)}
    while (sums := _backward(strategy, work, counts, scale)) is None:
        micro_tokens = _smaller(work, prefetcher)
        if strategy.is_model_parallel:
            raise MemoryRestart(state.step + 1, micro_tokens)
        work = prefetcher.get(state.batches, micro_tokens)

    with doing("reduce"):
        part = strategy.reduce()
    # The one point in an update at which the host waits for the device.
    own = torch.stack([part, *(sums.get(name, torch.zeros_like(part)) for name in counts)]).tolist()
    table = group.all_gather_floats([micro_tokens, *own, *(name in sums for name in counts)])
    if (least := int(table[:, 0].min())) < state.micro_tokens:
        state.micro_tokens = least
        log.warning(
            f"update {state.step + 1} ran out of memory, and was redone with "
            f"train.micro_tokens={least}"
        )
    each = zip(counts, *table[:, 2:].sum(0).reshape(2, -1).tolist(), strict=True)
    values = {name: value for name, value, given in each if given}  # Others are other phases'.
    norm = strategy.norm(table[:, 1]) / scale
    return Gradient(work, values, counts, norm, scale, bool(np.isfinite(table).all()))


def _backward(
    strategy: Strategy, work: LocalBatch, counts: dict[str, int], scale: float
) -> Sums | None:
    """None if memory ran out. Returning lets go of the failed pass's tensors."""
    try:
        with doing("backward"):  # The strategy sets its forward passes apart.
            return strategy.backward(work.batches, counts, scale)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None


def _smaller(work: LocalBatch, prefetcher: Prefetcher) -> int:
    """Half the largest micro-batch that can be divided."""
    costs = prefetcher.examples.costs
    if shared := [int(costs[piece].sum()) for piece in work.micro_batch_ids if len(piece) > 1]:
        return max(1, max(shared) // 2)
    longest = int(work.ids[costs[work.ids].argmax()])
    raise TrainingError(
        f"{prefetcher.examples.where(longest)}: this example of {costs[longest]:,} tokens does not fit "
        "in memory even alone; lower data.max_length or use a smaller model"
    )
