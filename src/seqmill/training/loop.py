"""The training loop: update, log, validate, save, stop."""

import time
from contextlib import closing, suppress

from seqmill.core.run_folder import RunFolder
from seqmill.parallel.stopping import Interrupted, Stop
from seqmill.training.checkpoints import Checkpoint, Checkpoints
from seqmill.training.logs.metrics import MetricsWriter, NoRecords
from seqmill.training.logs.progress import ProgressDisplay
from seqmill.training.logs.report import ReportLogger
from seqmill.training.logs.rows import training_row, validation_row
from seqmill.training.logs.tracing import Tracer
from seqmill.training.prefetch import Prefetcher
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.state import BestValidation, LogWindow
from seqmill.training.triggers import Triggers
from seqmill.training.update import update
from seqmill.training.validation import validate


class Loop:
    def __init__(self, context: TrainContext, folder: RunFolder, checkpoints: Checkpoints) -> None:
        self.context, self.recipe, self.state = context, context.recipe, context.state
        self.folder, self.checkpoints = folder, checkpoints
        self.due, self.report_logger = Triggers(context), ReportLogger(context, folder)

    def run(self, stop: Stop) -> None:
        """Train until the run is finished or `stop` asks, leaving a checkpoint either way."""
        context, state, due, group = self.context, self.state, self.due, self.context.strategy.group
        board = self.recipe.log.tensorboard
        with (
            closing(
                MetricsWriter(self.folder, state, board) if group.is_main else NoRecords()
            ) as records,
            closing(context.prefetcher()) as prefetcher,
            closing(ProgressDisplay(state.step, context.stages.total_steps)) as display,
            Tracer(self.recipe.log.trace, self.folder.trace, group) as tracer,
        ):
            while True:
                # A resumed run may owe a validation that a signal cut short.
                if not due.should_validate():
                    with tracer.update(state.step + 1):
                        applied = self._update(prefetcher)
                    self._log((applied and due.logs()) or due.at_end(), records, display)
                if due.should_validate():
                    with suppress(Interrupted):
                        self._validate(stop, records, display)
                    self._log(due.finished(), records, display)
                leaving = stop.requested() or due.finished()
                if leaving or due.saves():
                    state.metrics_bytes = records.sync()
                    self.after_save(
                        self.checkpoints.save(context.identity, state, context.strategy)
                    )
                if leaving:
                    return
                self.report_logger.report()

    def after_save(self, checkpoint: Checkpoint) -> None:
        """What follows a save. It can be repeated, so resuming completes it after a crash."""
        if not self.context.strategy.group.is_main:
            return
        if self.state.best.step in (None, self.state.step):
            self.folder.publish(checkpoint.model_files(), self.folder.model)
        if self.due.should_snapshot():
            self.folder.publish(checkpoint.model_files(), self.folder.snapshot(self.state.step))
        self.checkpoints.prune(self.recipe.checkpoint.keep)

    def _update(self, prefetcher: Prefetcher) -> bool:
        state, size, norms = self.state, self.state.micro_tokens, self.due.logs_norms_next()
        applied = update(state, prefetcher, self.context.strategy, self.recipe.train.clip, norms)
        if state.micro_tokens < size:
            text = f"Ran out of memory, and tried again with {state.micro_tokens:,} tokens a pass"
            self.report_logger.note("memory", text)
        if state.skipped_in_a_row:
            self.report_logger.note("skipped", "Skipped a gradient that was not finite")
        if not self.context.stages.stage_runs[self.context.stages.stage_of(state.step)].valid:
            state.best = (
                BestValidation()
            )  # That of an earlier stage must not outlast this one's training.
        return applied

    def _log(self, written: bool, records: NoRecords, display: ProgressDisplay) -> None:
        if self.state.interval.updates:
            figures = self.context.task.finalize_metrics(self.state.interval.tally.means())
            display.training(row := training_row(self.context, figures), figures, logged=written)
            if written:
                records.write(row)
                self.state.interval = LogWindow()

    def _validate(self, stop: Stop, records: NoRecords, display: ProgressDisplay) -> None:
        context, state, started = self.context, self.state, time.perf_counter()
        sets, size = (
            context.stages.stage_runs[context.stages.stage_of(state.step)].valid,
            state.micro_tokens,
        )
        with context.strategy.with_ema_weights():
            found = validate(context.strategy, sets, context.recipe, size, stop.raise_if_signalled)
        best = self._update_best(found.metrics)
        context.strategy.group.run_on_main(lambda: self.report_logger.validated(found, best))
        records.write(row := validation_row(context, found.metrics, time.perf_counter() - started))
        display.validation(row, best and not context.task.keeps_last)

    def _update_best(self, metrics: dict[str, float]) -> bool:
        """Move the best model, patience and the plateau. True if this validation is the best."""
        context, state, name = self.context, self.state, self.recipe.valid.metric
        higher, regular = context.task.metrics[name], self.due.plans_validation()
        stage = context.stages.stage_of  # Each is validated at its own length.
        if context.task.keeps_last or stage(state.best.step or state.step) < stage(state.step):
            state.best = BestValidation()
        state.best.consider(state.step, metrics, name, higher, regular)
        if regular and self.recipe.optim.schedule == "plateau":
            worse = -metrics[name] if higher else metrics[name]
            state.plateau.consider(metrics.get("loss", worse), self.recipe.optim.shrink)
        state.validated_step = state.step
        return state.best.step == state.step
