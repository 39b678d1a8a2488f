"""The rules for when a run logs, validates, saves and ends."""

from copy import copy

from seqmill.training.setup.prepare import PreparedRun


class Triggers:
    """The tests of what is due at the update that a run has reached. All processes answer alike."""

    def __init__(self, run: PreparedRun) -> None:
        self._stages = run.stages
        self._recipe = run.recipe
        self._state = run.state

    def is_quiet_after(self, updates: int) -> bool:
        """Return whether nothing would be due after this many more updates, were none skipped."""
        state = self._state
        counters = {"step": state.step + updates, "batches": state.batches + updates}
        later = copy(self)
        later._state = state.model_copy(update=counters)
        tests = (later.should_log, later.should_validate, later.should_save, later.made_last_update)
        return not any(
            test() for test in (*tests, later.is_before_decay, later.needs_parameter_norms)
        )

    def is_finished(self) -> bool:
        """Return whether the run has neither an update nor a validation left to make."""
        return self.is_out_of_patience() or (self.made_last_update() and not self.should_validate())

    def made_last_update(self) -> bool:
        """Return whether the run has reached `train.steps`, `train.epochs` or `optim.min_lr`."""
        section = self._recipe.train
        sampler = self._stages.stage_runs[0].sampler  # A run of several stages has no epochs.
        if section.epochs is not None and self._state.batches >= sampler.batches_in(section.epochs):
            return True
        if section.steps is not None and self._state.step >= section.steps:
            return True
        return self.reached_min_lr()

    def is_out_of_patience(self) -> bool:
        """Return whether early stopping ends the run here."""
        patience = self._recipe.valid.patience
        return patience is not None and self._state.best.stale >= patience

    def reached_min_lr(self) -> bool:
        """Return whether the next update's learning rate has shrunk to `optim.min_lr`."""
        step = self._state.step
        min_lr = self._recipe.optim.min_lr
        if not min_lr or step < max(1, self._stages.stage_runs[0].schedule.warmup_steps):
            return False
        # The margin is for rounding, since 0.1 * 0.1 is a little more than 0.01.
        return self._stages.learning_rate(step + 1) * self._state.plateau.factor <= min_lr * (
            1 + 1e-9
        )

    def should_log(self) -> bool:
        """Return whether `log.every` asks for a training row at this update."""
        return self._is_multiple_of(self._recipe.log.every)

    def needs_parameter_norms(self) -> bool:
        """Return whether the next update must measure the gradient norm of each parameter."""
        step = self._state.step + 1
        section = self._recipe.log
        return section.gradients and (step % section.every == 0 or step == self._stages.total_steps)

    def is_scheduled_validation(self) -> bool:
        """Return whether `valid.every` or `valid.at` names this update."""
        section = self._recipe.valid
        return self._is_multiple_of(section.every) or self._state.step in (section.at or ())

    def should_validate(self) -> bool:
        """Return whether a validation is still to be made: on schedule, or at a stage's end."""
        step = self._state.step
        ends_a_stage = self.made_last_update() or step in self._stages.bounds[1:-1]
        is_due = self.is_scheduled_validation() or ends_a_stage
        has_sets = bool(self._stages.stage_run_of(step).valid)
        return has_sets and is_due and self._state.validated_step < step

    def should_validate_start(self) -> bool:
        """Return whether the weights of `model.init` are still to be validated, as update 0."""
        start = self._state.start
        is_owed = start is not None and not start.metrics and self._state.step == 0
        has_sets = any(stage_run.valid for stage_run in self._stages.stage_runs)
        return is_owed and has_sets and self._recipe.model.init is not None

    def should_snapshot(self) -> bool:
        """Return whether to keep this update's model, for `valid.snapshots` or for later stages."""
        start = self._state.start
        if self._state.step == 0 and self._recipe.stages and start and start.is_candidate:
            return True  # Every stage has to beat the start, and falls back on it.
        return self._recipe.valid.snapshots and self._state.validated_step == self._state.step

    def should_save(self) -> bool:
        """Return whether a checkpoint is due, on schedule or because this model is to be kept."""
        is_kept = self._state.best.is_at(self._state.step) or self.should_snapshot()
        ends_a_stage = self._state.step in self._stages.bounds[1:-1]
        return is_kept or ends_a_stage or self._is_multiple_of(self._recipe.checkpoint.every)

    def is_before_decay(self) -> bool:
        """Return whether this is the update from which a longer run would go on."""
        schedule = self._stages.stage_runs[0].schedule
        return not self._recipe.stages and self._state.step == schedule.step_before_decay

    def _is_multiple_of(self, interval: int | None) -> bool:
        """Return whether the updates made are a positive multiple of `interval`, if it is set."""
        return interval is not None and self._state.step > 0 and self._state.step % interval == 0
