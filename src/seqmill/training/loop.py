"""The training loop: update, log, validate, save, stop."""

import math
import time
from contextlib import closing, suppress

from seqmill.core.run_folder import RunFolder
from seqmill.parallel.stopping import Interrupted, StopRequest
from seqmill.training.checkpoints import Checkpoint, Checkpoints
from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.rows import training_row, validation_row
from seqmill.training.logs.tracing import Tracer
from seqmill.training.prefetch import Prefetcher
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.state import BestValidation, LogWindow
from seqmill.training.triggers import Triggers
from seqmill.training.update import update
from seqmill.training.validation import validate
from seqmill.utils.errors import TrainingError
from seqmill.utils.messages import log


class Loop:
    """The loop that every process of a run goes through in step with the others."""

    def __init__(
        self, context: TrainContext, folder: RunFolder, checkpoints: Checkpoints, logger: RunLogger
    ) -> None:
        self.triggers = Triggers(context)
        self._context = context
        self._recipe = context.recipe
        self._state = context.state
        self._group = context.strategy.group
        self._folder = folder
        self._checkpoints = checkpoints
        self._logger = logger

    def run(self, stop: StopRequest) -> None:
        """Train until the run is finished or `stop` asks, leaving a checkpoint either way."""
        triggers = self.triggers
        with (
            closing(self._context.prefetcher()) as prefetcher,
            Tracer(self._recipe.log.trace, self._folder.trace, self._group) as tracer,
        ):
            while True:
                # A resumed run may owe a validation that a signal cut short.
                if not triggers.should_validate():
                    with tracer.update(self._state.step + 1):
                        applied = self._update(prefetcher)
                    row_is_due = applied and triggers.should_log()
                    self._log(end_row=row_is_due or triggers.made_last_update())
                if triggers.should_validate():
                    with suppress(Interrupted):
                        self._validate(stop)
                    self._log(end_row=triggers.is_finished())
                is_leaving = stop.requested() or triggers.is_finished()
                if is_leaving or triggers.should_save():
                    self._save()
                if is_leaving:
                    return

    def after_save(self, checkpoint: Checkpoint) -> None:
        """Publish a checkpoint's model if it is to be kept, and delete the oldest checkpoints.

        This can be repeated, so resuming completes it after a crash.
        """
        if not self._group.is_main:
            return
        step = self._state.step
        if self._state.best.step in (None, step):
            self._folder.publish(checkpoint.model_files(), self._folder.model)
        if self.triggers.should_snapshot():
            self._folder.publish(checkpoint.model_files(), self._folder.snapshot(step))
        self._checkpoints.prune(self._recipe.checkpoint.keep)

    def _update(self, prefetcher: Prefetcher) -> bool:
        """Learn from the next batch, and return False if its gradient had to be skipped."""
        state = self._state
        micro_tokens_before = state.micro_tokens
        with_norms = self.triggers.needs_parameter_norms()
        clip = self._recipe.train.clip
        applied = update(state, prefetcher, self._context.strategy, clip, with_norms)
        if state.micro_tokens < micro_tokens_before:
            text = f"Ran out of memory, and tried again with {state.micro_tokens:,} tokens a pass"
            self._logger.on_event("memory", text)
        if state.skipped_in_a_row:
            self._logger.on_event("skipped", "Skipped a gradient that was not finite")
        if not self._context.stages.stage_run_of(state.step).valid:
            # An earlier stage's best model must not outlast this stage's training.
            state.best = BestValidation()
        return applied

    def _log(self, end_row: bool) -> None:
        """Pass on the figures since the last training row, and with `end_row` begin a new row."""
        if not self._state.interval.updates:
            return
        row = training_row(self._context)
        if end_row:
            self._logger.on_row(row)
            self._state.interval = LogWindow()
        self._logger.on_update(row)

    def _validate(self, stop: StopRequest) -> None:
        """Score the model on the present stage's validation sets, and log the result."""
        started_at = time.perf_counter()
        strategy = self._context.strategy
        sets = self._context.stages.stage_run_of(self._state.step).valid
        with strategy.with_ema_weights():
            validation = validate(strategy, sets, self._state.micro_tokens, stop.raise_if_signalled)
        self._record_validation(validation.metrics)
        # The outputs may take longer to write than the other processes would wait in silence.
        self._group.run_on_main(lambda: self._logger.on_validation(validation))
        seconds = time.perf_counter() - started_at
        self._logger.on_row(validation_row(self._context, validation.metrics, seconds))

    def _record_validation(self, metrics: dict[str, float]) -> None:
        """Move the best model, early stopping and the `plateau` schedule on by one validation."""
        state = self._state
        stages = self._context.stages
        metric = self._recipe.valid.metric
        if metric not in metrics:
            raise TrainingError(
                f"valid.metric={metric}, but the task's validation gives only {', '.join(metrics)}"
            )
        if not math.isfinite(metrics[metric]):
            log.warning(f"valid.metric={metric} is {metrics[metric]}, so it cannot choose a model")
        higher_is_better = self._context.task.metrics.get(metric, False)
        is_scheduled = self.triggers.is_scheduled_validation()
        # Each stage is validated at its own length, so the metrics of two cannot be compared.
        is_new_stage = stages.stage_of(state.best.step or state.step) < stages.stage_of(state.step)
        if self._context.keeps_last or is_new_stage:
            state.best = BestValidation()
        state.best.consider(state.step, metrics, metric, higher_is_better, is_scheduled)
        if is_scheduled and self._recipe.optim.schedule == "plateau":
            metric_as_loss = -metrics[metric] if higher_is_better else metrics[metric]
            state.plateau.consider(metrics.get("loss", metric_as_loss), self._recipe.optim.shrink)
        state.validated_step = state.step

    def _save(self) -> None:
        """Write a checkpoint of the present update, once the logs that it counts on are safe."""
        self._logger.before_save()
        context = self._context
        self.after_save(
            self._checkpoints.save(context.identity, self._state, context.strategy, context.seen)
        )
