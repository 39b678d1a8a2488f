"""What is due at the point that a run has reached."""

from seqmill.training.setup.prepare import PreparedRun


class Triggers:
    def __init__(self, context: PreparedRun) -> None:
        self._course, self._recipe, self._state = context.stages, context.recipe, context.state

    def finished(self) -> bool:
        return self.out_of_patience() or (self.at_end() and not self.should_validate())

    def at_end(self) -> bool:
        steps, epochs, state = self._recipe.train.steps, self._recipe.train.epochs, self._state
        sampler = self._course.stage_runs[0].sampler  # A run of several stages has no epochs.
        out_of_data = epochs is not None and state.batches >= sampler.batches_in(epochs)
        return out_of_data or (steps is not None and state.step >= steps) or self.out_of_rate()

    def out_of_patience(self) -> bool:
        patience = self._recipe.valid.patience
        return patience is not None and self._state.best.stale >= patience

    def out_of_rate(self) -> bool:
        """Whether the next update's rate has been shrunk to `optim.min_lr`."""
        step, least = self._state.step, self._recipe.optim.min_lr
        if not least or step < max(1, self._course.stage_runs[0].schedule.warmup_steps):
            return False
        return self._course.rate(step + 1) * self._state.plateau.factor <= least * (1 + 1e-9)

    def logs(self) -> bool:
        return self._every(self._recipe.log.every)

    def logs_norms_next(self) -> bool:
        step, section = self._state.step + 1, self._recipe.log
        return section.gradients and (step % section.every == 0 or step == self._course.total_steps)

    def plans_validation(self) -> bool:
        section = self._recipe.valid
        return self._every(section.every) or self._state.step in (section.at or ())

    def should_validate(self) -> bool:
        step = self._state.step
        due = self.plans_validation() or self.at_end() or step in self._course.bounds[1:-1]
        valid = self._course.stage_runs[self._course.stage_of(step)].valid
        return bool(valid) and due and self._state.validated_step < step

    def should_snapshot(self) -> bool:
        return self._recipe.valid.snapshots and self._state.validated_step == self._state.step

    def saves(self) -> bool:
        kept = self._state.best.step == self._state.step or self.should_snapshot()
        return kept or self._every(self._recipe.checkpoint.every)

    def _every(self, updates: int | None) -> bool:
        return updates is not None and self._state.step > 0 and self._state.step % updates == 0
