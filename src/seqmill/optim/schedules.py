"""Learning-rate schedules: pure functions of the update's number."""

import math
from dataclasses import dataclass
from typing import Self

from seqmill.recipe.schema import OptimSection, ScheduleName


@dataclass(frozen=True)
class Schedule:
    name: ScheduleName
    peak: float
    warmup_steps: int
    total_steps: int
    decay_share: float

    @classmethod
    def of(cls, section: OptimSection, total_steps: int) -> Self:
        assert section.lr is not None and section.warmup is not None, "the recipe is not resolved"
        warmup = section.warmup * total_steps if section.warmup < 1 else section.warmup
        return cls(section.schedule, section.lr, round(warmup), total_steps, section.decay_share)

    def rate(self, step: int) -> float:
        """The rate of update `step`, counted from 1.

        Warm-up reaches the peak at its last update. Decay would reach zero one update after the
        run, so that no update is wasted on a rate of zero.
        """
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.name == "inverse_sqrt":
            return self.peak * math.sqrt(max(1, self.warmup_steps) / step)
        decay_steps = self.total_steps - self.warmup_steps
        if self.name == "wsd":
            decay_steps = min(decay_steps, round(self.decay_share * self.total_steps))
        left = min(1.0, (self.total_steps - step + 1) / max(1, decay_steps))
        return self.peak * (math.sin(left * math.pi / 2) ** 2 if self.name == "cosine" else left)

    def continues(self, other: "Schedule", steps_done: int) -> bool:
        """Whether the two gave the same rates to the updates made so far."""
        return self == other or (
            steps_done <= self.total_steps
            and all(self.rate(step) == other.rate(step) for step in range(1, steps_done + 1))
        )
