"""The training loop: when to update, log, validate, save and stop."""

import time
from contextlib import closing, suppress
from functools import partial

from seqmill.parallel.stopping import Interrupted, Stop
from seqmill.training.checkpoints import Checkpoint, Checkpoints
from seqmill.training.display import Display
from seqmill.training.job import Job
from seqmill.training.records import NoRecords, Records, Row
from seqmill.training.run_folder import RunFolder
from seqmill.training.state import Best, Interval
from seqmill.training.tracing import Tracer
from seqmill.training.update import update
from seqmill.training.validation import validate


class Loop:
    def __init__(self, job: Job, folder: RunFolder, checkpoints: Checkpoints) -> None:
        self.job, self.recipe, self.state = job, job.recipe, job.state
        self.folder, self.checkpoints = folder, checkpoints

    def run(self, stop: Stop) -> None:
        """Train until the run is finished or `stop` asks, leaving a checkpoint either way."""
        job, recipe, state = self.job, self.recipe, self.state
        leads = job.strategy.group.leads
        records = Records(self.folder, state, recipe.log.tensorboard) if leads else NoRecords()
        with (
            closing(records),
            closing(job.feed()) as feed,
            closing(Display(state.step, job.course.total_steps)) as display,
            Tracer(recipe.log.trace, self.folder.trace, job.strategy.group) as tracer,
        ):
            while True:
                # A resumed run may owe a validation that a signal cut short.
                if not self._owes_validation():
                    norms = recipe.log.gradients and self._logs_next()
                    with tracer.update(state.step + 1):
                        applied = update(state, feed, job.strategy, recipe.train.clip, norms)
                    due = (applied and self._every(recipe.log.every)) or self._at_end()
                    self._log(due, records, display)
                if self._owes_validation():
                    with suppress(Interrupted):
                        self._validate(stop, records, display)
                    self._log(self.finished(), records, display)
                leaving = stop.requested() or self.finished()
                kept = state.best.step == state.step or self._owes_snapshot()
                if leaving or kept or self._every(recipe.checkpoint.every):
                    state.metrics_bytes = records.sync()
                    self.settle(self.checkpoints.save(job.identity, state, job.strategy))
                if leaving:
                    return

    def finished(self) -> bool:
        return self.out_of_patience() or (self._at_end() and not self._owes_validation())

    def out_of_patience(self) -> bool:
        patience = self.recipe.valid.patience
        return patience is not None and self.state.best.stale >= patience

    def out_of_rate(self) -> bool:
        """Whether the next update's rate has been shrunk to `optim.min_lr`."""
        step, least = self.state.step, self.recipe.optim.min_lr
        if not least or step < max(1, self.job.course.legs[0].schedule.warmup_steps):
            return False
        return self.job.course.rate(step + 1) * self.state.plateau.factor <= least * (1 + 1e-9)

    def settle(self, checkpoint: Checkpoint) -> None:
        """What follows a save. It can be repeated, so resuming completes it after a crash."""
        if not self.job.strategy.group.leads:
            return
        if self.state.best.step in (None, self.state.step):
            self.folder.publish(checkpoint.model_files(), self.folder.model)
        if self._owes_snapshot():
            self.folder.publish(checkpoint.model_files(), self.folder.snapshot(self.state.step))
        self.checkpoints.prune(self.recipe.checkpoint.keep)

    def _at_end(self) -> bool:
        steps, epochs = self.recipe.train.steps, self.recipe.train.epochs
        plan = self.job.course.legs[0].plan  # A run of several stages has no epochs.
        out_of_data = epochs is not None and self.state.batches >= plan.batches_in(epochs)
        return out_of_data or (steps is not None and self.state.step >= steps) or self.out_of_rate()

    def _every(self, updates: int | None) -> bool:
        return updates is not None and self.state.step > 0 and self.state.step % updates == 0

    def _logs_next(self) -> bool:
        step = self.state.step + 1
        return step % self.recipe.log.every == 0 or step == self.job.course.total_steps

    def _owes_snapshot(self) -> bool:
        return self.recipe.valid.snapshots and self.state.validated_step == self.state.step

    def _planned_validation(self) -> bool:
        return self._every(self.recipe.valid.every) or self.state.step in (
            self.recipe.valid.at or ()
        )

    def _owes_validation(self) -> bool:
        due = self._planned_validation() or self._at_end()
        due = due or self.state.step in self.job.course.bounds[1:-1]
        validates = self.job.course.legs[0].valid is not None
        return validates and due and self.state.validated_step < self.state.step

    def _log(self, due: bool, records: NoRecords, display: Display) -> None:
        job, interval = self.job, self.state.interval
        if not interval.updates:
            return
        memory = job.hardware.peak_megabytes()
        figures = job.task.summarise(interval.tally.means())
        row = self._row("train") | figures
        row |= {
            "lr": interval.rate,
            "grad_norm": interval.norm_sum / interval.updates,
            "clipped": interval.clipped / interval.updates,
            "memory_mb": memory and float(job.strategy.group.collect([memory]).max()),
        }
        row |= interval.model_dump(include={"updates", "skipped", "tokens", "examples", "seconds"})
        row |= {f"grad_norm/{name}": norm for name, norm in interval.norms.items()}
        if job.hardware.precision == "fp16":
            row |= {"loss_scale": self.state.loss_scale, "overflows": interval.overflows}
        display.training(row, figures, logged=due)
        if due:
            records.write(row)
            self.state.interval = Interval()

    def _validate(self, stop: Stop, records: NoRecords, display: Display) -> None:
        job, state, started = self.job, self.state, time.perf_counter()
        stage = job.course.stage_of(state.step)
        examples = job.course.legs[stage].valid
        assert examples is not None
        hooks = stop.raise_if_signalled, partial(self.folder.keep_outputs, state.step)
        with job.strategy.published():
            metrics = validate(job.strategy, examples, job.recipe, state.micro_tokens, *hooks)
        # Each stage is validated at its own length.
        if job.task.keeps_last or job.course.stage_of(state.best.step or state.step) < stage:
            state.best = Best()
        name = job.recipe.valid.metric
        regular = self._planned_validation()
        state.best.consider(state.step, metrics, name, job.task.metrics[name], regular)
        if regular and job.recipe.optim.schedule == "plateau":
            worse = metrics[name] * (-1 if job.task.metrics[name] else 1)
            state.plateau.consider(metrics.get("loss", worse), job.recipe.optim.shrink)
        state.validated_step = state.step
        row = self._row("valid") | metrics | {"seconds": time.perf_counter() - started}
        records.write(row)
        display.validation(row, best=state.best.step == state.step)

    def _row(self, split: str) -> Row:
        epoch = round(self.job.course.epochs_in(self.state.batches), 4)
        return {"split": split, "step": self.state.step, "epoch": epoch}
