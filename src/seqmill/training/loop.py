"""The training loop: update, log, validate, save, stop."""

import time
from contextlib import closing, suppress

from seqmill.core.run_folder import RunFolder
from seqmill.parallel.stopping import Interrupted, Stop
from seqmill.training.checkpoints import Checkpoint, Checkpoints
from seqmill.training.logs.metrics import NoRecords, Records
from seqmill.training.logs.progress import Display
from seqmill.training.logs.report import Chronicle
from seqmill.training.logs.rows import training_row, validation_row
from seqmill.training.logs.tracing import Tracer
from seqmill.training.prefetch import Feed
from seqmill.training.setup.prepare import Job
from seqmill.training.state import Best, Interval
from seqmill.training.triggers import Timetable
from seqmill.training.update import update
from seqmill.training.validation import validate


class Loop:
    def __init__(self, job: Job, folder: RunFolder, checkpoints: Checkpoints) -> None:
        self.job, self.recipe, self.state = job, job.recipe, job.state
        self.folder, self.checkpoints = folder, checkpoints
        self.due, self.chronicle = Timetable(job), Chronicle(job, folder)

    def run(self, stop: Stop) -> None:
        """Train until the run is finished or `stop` asks, leaving a checkpoint either way."""
        job, state, due, group = self.job, self.state, self.due, self.job.strategy.group
        board = self.recipe.log.tensorboard
        with (
            closing(Records(self.folder, state, board) if group.leads else NoRecords()) as records,
            closing(job.feed()) as feed,
            closing(Display(state.step, job.course.total_steps)) as display,
            Tracer(self.recipe.log.trace, self.folder.trace, group) as tracer,
        ):
            while True:
                # A resumed run may owe a validation that a signal cut short.
                if not due.owes_validation():
                    with tracer.update(state.step + 1):
                        applied = self._update(feed)
                    self._log((applied and due.logs()) or due.at_end(), records, display)
                if due.owes_validation():
                    with suppress(Interrupted):
                        self._validate(stop, records, display)
                    self._log(due.finished(), records, display)
                leaving = stop.requested() or due.finished()
                if leaving or due.saves():
                    state.metrics_bytes = records.sync()
                    self.settle(self.checkpoints.save(job.identity, state, job.strategy))
                if leaving:
                    return
                self.chronicle.report()

    def settle(self, checkpoint: Checkpoint) -> None:
        """What follows a save. It can be repeated, so resuming completes it after a crash."""
        if not self.job.strategy.group.leads:
            return
        if self.state.best.step in (None, self.state.step):
            self.folder.publish(checkpoint.model_files(), self.folder.model)
        if self.due.owes_snapshot():
            self.folder.publish(checkpoint.model_files(), self.folder.snapshot(self.state.step))
        self.checkpoints.prune(self.recipe.checkpoint.keep)

    def _update(self, feed: Feed) -> bool:
        state, size, norms = self.state, self.state.micro_tokens, self.due.logs_norms_next()
        applied = update(state, feed, self.job.strategy, self.recipe.train.clip, norms)
        if state.micro_tokens < size:
            text = f"Ran out of memory, and tried again with {state.micro_tokens:,} tokens a pass"
            self.chronicle.note("memory", text)
        if state.skipped_in_a_row:
            self.chronicle.note("skipped", "Skipped a gradient that was not finite")
        if not self.job.course.legs[self.job.course.stage_of(state.step)].valid:
            state.best = Best()  # That of an earlier stage must not outlast this one's training.
        return applied

    def _log(self, written: bool, records: NoRecords, display: Display) -> None:
        if self.state.interval.updates:
            figures = self.job.task.summarise(self.state.interval.tally.means())
            display.training(row := training_row(self.job, figures), figures, logged=written)
            if written:
                records.write(row)
                self.state.interval = Interval()

    def _validate(self, stop: Stop, records: NoRecords, display: Display) -> None:
        job, state, started = self.job, self.state, time.perf_counter()
        sets, size = job.course.legs[job.course.stage_of(state.step)].valid, state.micro_tokens
        with job.strategy.published():
            found = validate(job.strategy, sets, job.recipe, size, stop.raise_if_signalled)
        best = self._weigh(found.metrics)
        job.strategy.group.lead(lambda: self.chronicle.validated(found, best))
        records.write(row := validation_row(job, found.metrics, time.perf_counter() - started))
        display.validation(row, best and not job.task.keeps_last)

    def _weigh(self, metrics: dict[str, float]) -> bool:
        """Move the best model, patience and the plateau. True if this validation is the best."""
        job, state, name = self.job, self.state, self.recipe.valid.metric
        higher, regular = job.task.metrics[name], self.due.plans_validation()
        stage = job.course.stage_of  # Each is validated at its own length.
        if job.task.keeps_last or stage(state.best.step or state.step) < stage(state.step):
            state.best = Best()
        state.best.consider(state.step, metrics, name, higher, regular)
        if regular and self.recipe.optim.schedule == "plateau":
            worse = -metrics[name] if higher else metrics[name]
            state.plateau.consider(metrics.get("loss", worse), self.recipe.optim.shrink)
        state.validated_step = state.step
        return state.best.step == state.step
