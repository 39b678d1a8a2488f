"""One update: its gradient, through any shortage of memory, and then its step or its skipping."""

import math
import time

import torch
from torch import Tensor

from seqmill.errors import TrainingError
from seqmill.hardware import is_out_of_memory
from seqmill.messages import log
from seqmill.optim.schedules import Schedule
from seqmill.parallel.strategy import Strategy
from seqmill.training.feed import Feed, Work
from seqmill.training.state import State

MAX_SKIPS_IN_A_ROW = 10


def update(state: State, feed: Feed, strategy: Strategy, schedule: Schedule, clip: float) -> bool:
    """Draw the next batch and learn from it. False if the gradient was not finite."""
    started = time.perf_counter()
    work, sums = _backward(state, feed, strategy)
    # The one point in an update at which the host waits for the device.
    norm, *values = torch.stack([strategy.gradient_norm(), *sums.values()]).tolist()
    state.batches += 1
    interval = state.interval
    finite = all(math.isfinite(value) for value in (norm, *values))
    if finite:
        clipped = 0 < clip < norm
        state.step += 1
        state.skipped_in_a_row = 0
        strategy.step(schedule.rate(state.step), clip / norm if clipped else 1.0)
        interval.tally.add(dict(zip(sums, values, strict=True)), work.counts)
        interval.updates += 1
        interval.clipped += clipped
        interval.norm_sum += norm
        interval.tokens += work.tokens
        interval.examples += sum(len(piece) for piece in work.pieces)
    else:
        state.skipped_in_a_row += 1
        interval.skipped += 1
        if state.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise TrainingError(
                f"update {state.step + 1}: the gradient was not finite for {MAX_SKIPS_IN_A_ROW} "
                "batches in a row; try a lower optim.lr or a longer optim.warmup"
            )
        log.warning("update %d: the gradient is not finite; skipping its batch", state.step + 1)
    interval.seconds += time.perf_counter() - started
    return finite


def _backward(state: State, feed: Feed, strategy: Strategy) -> tuple[Work, dict[str, Tensor]]:
    while True:
        work = feed.get(state.batches, state.micro_tokens)
        try:
            return work, strategy.backward(work.batches, work.counts)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, the failed pass's tensors have been let go.
        costs = feed.examples.costs
        shared = [int(costs[piece].sum()) for piece in work.pieces if len(piece) > 1]
        if not shared:
            longest = int(work.pieces[-1][0])
            raise TrainingError(
                f"{feed.examples.where(longest)}: this example of {costs[longest]:,} tokens does "
                "not fit in memory even alone; lower data.max_length or use a smaller model"
            )
        state.micro_tokens = max(1, max(shared) // 2)
        log.warning(
            "update %d ran out of memory; redoing it with train.micro_tokens=%d",
            state.step + 1,
            state.micro_tokens,
        )
