"""Learning-rate schedules: pure functions of the update's number."""

import math
from dataclasses import dataclass
from typing import Self

from seqmill.recipe.schema import OptimSection, ScheduleName, ShrinkingSchedule

# `one_cycle` starts and ends at these shares of its peak, as PyTorch's `OneCycleLR` does.
_ONE_CYCLE_START = 1 / 25
_ONE_CYCLE_END = 1 / 250_000


def warmup_in_updates(warmup: float, cycle_steps: int) -> int:
    """Return the updates of an `optim.warmup`, which below 1 is a share of `cycle_steps`."""
    return round(warmup * cycle_steps if warmup < 1 else warmup)


@dataclass(frozen=True)
class Schedule:
    """The learning rate of each update of a run or a stage: a warm-up, and then the curve `name`.

    `plateau` is constant here, because its cuts depend on validation and the loop applies them.
    """

    name: ScheduleName | ShrinkingSchedule
    peak: float  # The learning rate at the end of the warm-up.
    warmup_steps: int
    total_steps: int
    decay_share: float  # `wsd` decays over this share of the updates.
    epoch_steps: int = 1  # An epoch has this many updates.
    epoch_decay: float = 1.0  # The learning rate is multiplied by this after each epoch.
    restarts: bool = False  # If true, the warm-up and the curve begin again with each epoch.
    # `anneal` multiplies the peak by one of these in each of the first epochs, and then by a
    # further `shrink` in each later one.
    epoch_factors: tuple[float, ...] = ()
    shrink: float = 1.0

    @classmethod
    def of(cls, section: OptimSection, total_steps: int, epoch_steps: int = 1) -> Self:
        """Return the schedule of a resolved `optim` section, given the lengths in updates."""
        assert section.lr is not None and section.warmup is not None, "the recipe is not resolved"
        restarts = section.cycle == "epoch"
        cycle_steps = epoch_steps if restarts else total_steps
        warmup_steps = warmup_in_updates(section.warmup, cycle_steps)
        peak = section.lr
        if section.schedule == "noam":  # It is `inverse_sqrt`, with its peak given in other terms.
            assert section.width is not None, "the recipe is not resolved"
            peak /= math.sqrt(section.width * max(1, warmup_steps))
        # The last listed learning rate holds until annealing begins.
        listed = [1.0, *(lr / peak for lr in section.epoch_rates or ())]
        early_epochs = range((section.anneal_from or 1) - 1)
        return cls(
            name=section.schedule,
            peak=peak,
            warmup_steps=warmup_steps,
            total_steps=total_steps,
            decay_share=section.decay_share,
            epoch_steps=epoch_steps,
            epoch_decay=section.epoch_decay,
            restarts=restarts,
            epoch_factors=tuple(listed[min(epoch, len(listed) - 1)] for epoch in early_epochs),
            shrink=section.shrink if section.anneal_from else 1.0,
        )

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of update `step`, counted from 1."""
        epoch, steps_into_epoch = divmod(step - 1, self.epoch_steps)
        if self.restarts:
            lr = self._compute_in_cycle(steps_into_epoch + 1, self.epoch_steps)
        else:
            lr = self._compute_in_cycle(step, self.total_steps)
        factors_so_far = self.epoch_factors[: epoch + 1]
        last_factor = factors_so_far[-1] if factors_so_far else 1.0
        anneal_factor = last_factor * self.shrink ** (epoch + 1 - len(factors_so_far))
        return lr * self.epoch_decay**epoch * anneal_factor

    @property
    def step_before_decay(self) -> int | None:
        """The last update before `wsd` decays, which a longer run shares; None if there is none."""
        if self.name != "wsd" or self.restarts:
            return None
        step = self.total_steps - self._decay_steps(self.total_steps)
        return step if 0 < step < self.total_steps else None

    def shared_steps(self, other: "Schedule", most: int) -> int:
        """Return for how many updates, up to `most`, `other` has had the same learning rates."""
        most = min(most, self.total_steps, other.total_steps)
        for step in range(most):
            if self.learning_rate(step + 1) != other.learning_rate(step + 1):
                return step
        return most

    def _decay_steps(self, cycle_steps: int) -> int:
        """Return over how many of a cycle's last updates the learning rate falls to zero."""
        after_warmup = cycle_steps - self.warmup_steps
        if self.name == "wsd":
            return min(after_warmup, round(self.decay_share * cycle_steps))
        return after_warmup

    def _compute_in_cycle(self, step: int, cycle_steps: int) -> float:
        """Return the learning rate at `step` of one warm-up and curve, before any epoch's factor.

        The warm-up reaches the peak at its last update. A decay would reach zero one update after
        the cycle, so that no update is wasted on a learning rate of zero.
        """
        warmup_steps = self.warmup_steps
        if self.name == "one_cycle":
            return self._compute_one_cycle(step, cycle_steps)
        if step <= warmup_steps:
            return self.peak * step / warmup_steps
        if self.name in ("constant", "plateau", "anneal"):
            return self.peak
        if self.name in ("inverse_sqrt", "noam"):
            return self.peak * math.sqrt(max(1, warmup_steps) / step)
        decay_steps = self._decay_steps(cycle_steps)
        share_left = min(1.0, (cycle_steps - step + 1) / max(1, decay_steps))
        if self.name == "cosine":
            return self.peak * math.sin(share_left * math.pi / 2) ** 2
        return self.peak * share_left

    def _compute_one_cycle(self, step: int, cycle_steps: int) -> float:
        """Return the learning rate of `one_cycle`, a straight line up to the peak and one down."""
        peak_step = max(1, self.warmup_steps)
        if step <= peak_step:
            end_share = _ONE_CYCLE_START
            distance_from_peak = (peak_step - step) / max(1, peak_step - 1)
        else:
            end_share = _ONE_CYCLE_END
            distance_from_peak = (step - peak_step) / (cycle_steps - peak_step)
        return self.peak * (1 + (end_share - 1) * distance_from_peak)
