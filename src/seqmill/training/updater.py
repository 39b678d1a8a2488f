"""Making a run's updates: one at a time, or with fixed shapes a stretch at a time.

In a stretch, the host queues updates as if all would succeed, and reads their records at the end.
If the device halted, the run goes back to that batch, which costs nothing since a batch is a
function of its number. So the length of a stretch has no bearing on what is learnt.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from seqmill.nn.batch import PackedBatch
from seqmill.nn.filled import is_filled
from seqmill.parallel.data_parallel import DataParallel
from seqmill.parallel.reduction import reduce_named
from seqmill.training import update as plain
from seqmill.training.fixed_shapes.capacity import Shapes
from seqmill.training.fixed_shapes.device_update import DeviceUpdate, Record
from seqmill.training.prefetch import LocalBatch
from seqmill.training.setup.prepare import TrainContext

# A stretch aims to last this long, which is how soon the progress line moves and a signal is heard.
_STRETCH_SECONDS = 0.5


class _Queued(NamedTuple):
    """An update that the device has been given, and whose record has not been read."""

    local_batch: LocalBatch
    counts: dict[str, int]
    lr: float
    record: Tensor
    # If this process's passes failed, the micro-batch size to try again with, and otherwise 0.
    retry_tokens: int


class Updater:
    """The maker of a run's updates, which must be closed. Every process must call alike."""

    def __init__(self, context: TrainContext) -> None:
        self._context = context
        self._state = context.state
        self._prefetcher = context.prefetcher()
        self._is_queued = context.shapes is not None and context.strategy.steps_on_device
        self._shapes: Shapes | None = None
        self._device_update: DeviceUpdate  # This is in use while there are shapes.
        self._longest_stretch = 1
        self._must_redo_plainly = False

    def advance(
        self, may_go_past: Callable[[int], bool] = lambda _: False, norms: bool = False
    ) -> bool:
        """Learn from one batch or more, and return whether any weights were stepped.

        `may_go_past(n)` says whether nothing is due after n more updates. With `norms`, there is
        one update, which also logs each parameter's gradient norm.
        """
        context, state = self._context, self._state
        if not self._is_queued or self._must_redo_plainly:
            self._must_redo_plainly = False
            clip = context.recipe.train.clip
            return plain.update(state, self._prefetcher, context.strategy, clip, norms)
        started = time.perf_counter()
        step_before = state.step
        queued = self._queue_stretch(lambda count: not norms and may_go_past(count))
        records = self._device_update.read([each.record for each in queued])
        seconds = time.perf_counter() - started
        state.interval.seconds += seconds
        self._settle(queued, records, seconds, norms)
        return state.step > step_before or self.advance(may_go_past, norms)

    def close(self) -> None:
        """Stop building batches, and free the graphs, which must not outlive a process group."""
        self._prefetcher.close()
        self._release()

    def _queue_stretch(self, may_go_past: Callable[[int], bool]) -> list[_Queued]:
        """Queue updates until something is due, the shapes change, or any process has failed."""
        context, state = self._context, self._state
        longest = self._longest_stretch
        loss_scale = 1.0
        if context.hardware.precision == "fp16":
            loss_scale = plain.grown_loss_scale(state)
            longest = min(longest, plain.SCALE_GROWTH_STEPS - state.steps_at_scale)
        queued: list[_Queued] = []
        while not queued or (len(queued) < longest and may_go_past(len(queued))):
            number = state.batches + len(queued)
            local_batch = self._prefetcher.get(number, state.micro_tokens)
            shapes = local_batch.shapes
            assert shapes is not None
            failure = queued[-1].retry_tokens if queued else 0
            totals = reduce_named(context.strategy.group, {}, local_batch.counts, failure=failure)
            if queued and (shapes is not self._shapes or totals.per_rank["failure"].any()):
                break
            if shapes is not self._shapes:
                self._allocate(shapes)
            step = state.step + len(queued) + 1
            lr = context.stages.learning_rate(step) * state.plateau.factor
            self._device_update.begin(step, lr, loss_scale, totals.counts)
            retry_tokens = self._queue_passes(local_batch, shapes.blank.inputs)
            record = self._device_update.step(has_failed=retry_tokens > 0)
            queued.append(_Queued(local_batch, totals.counts, lr, record, retry_tokens))
        return queued

    def _queue_passes(self, local_batch: LocalBatch, blank: PackedBatch) -> int:
        """Queue an update's passes, and return 0, or if one fails the size to try again with."""
        passes = [micro_batch.inputs for micro_batch in local_batch.micro_batches]
        # The last pass holds the collectives, so every process must make one, of the same kind.
        passes.sort(key=is_filled)
        last = passes.pop() if passes and is_filled(passes[-1]) else blank

        def accumulate() -> None:
            """Queue every pass but the last."""
            for inputs in passes:
                self._device_update.accumulate(inputs)

        retry_tokens = 0
        for work in (accumulate, partial(self._device_update.finish_passes, last)):
            try:
                work()
            except Exception as error:
                examples, micro_tokens = self._prefetcher.examples, self._state.micro_tokens
                retry_tokens = plain.size_to_retry(error, local_batch, examples, micro_tokens)
        return retry_tokens

    def _settle(
        self, queued: list[_Queued], records: list[Record], seconds: float, norms: bool
    ) -> None:
        """Count the updates that were taken, and arrange to redo the first that was not."""
        context, state = self._context, self._state
        clip = context.recipe.train.clip
        taken = sum(record.taken for record in records)
        for each, record in zip(queued[:taken], records, strict=False):
            gradient = plain.Gradient(
                each.local_batch, record.sums, each.counts, record.norm, 1, True
            )
            plain.record_update(state.interval, [gradient], context.stages.examples, each.lr, clip)
            state.step += 1
            state.batches += 1
            state.skipped_in_a_row = 0
            state.steps_at_scale += context.hardware.precision == "fp16"
            if norms:
                scale = plain.clip_factor(record.norm, clip)
                state.interval.norms |= plain.parameter_norms(context.strategy, 0, scale)
        retry_tokens = queued[taken].retry_tokens if taken < len(queued) else 0
        gathered = context.strategy.group.all_gather_named({"retry": retry_tokens, "time": seconds})
        self._longest_stretch = int(_STRETCH_SECONDS * len(queued) / gathered["time"].max())
        if taken < len(queued):
            self._release()  # What comes next may need the graphs' memory.
            retries = gathered["retry"][gathered["retry"] > 0]
            if len(retries):
                plain.lower_micro_tokens(state, int(retries.min()))
            else:
                self._must_redo_plainly = True  # That skips the batch, or lowers fp16's scale.

    def _allocate(self, shapes: Shapes) -> None:
        """Make the buffers for updates of these shapes, in place of any others."""
        self._release()
        context = self._context
        assert isinstance(context.strategy, DataParallel)
        clip = context.recipe.train.clip
        self._device_update = DeviceUpdate(context.strategy, context.model, shapes.blank, clip)
        self._shapes = shapes

    def _release(self) -> None:
        """Free any buffers and graphs."""
        if self._shapes is not None:
            self._shapes = None
            self._device_update.release()
