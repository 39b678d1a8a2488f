"""Learning-rate schedules: pure functions of the update's number."""

import math
from dataclasses import dataclass
from typing import Self

from seqmill.recipe.schema import OptimSection, ScheduleName, Shrinking

_ONE_CYCLE_ENDS = 1 / 25, 1 / 250_000  # As shares of the peak. They are PyTorch's.


@dataclass(frozen=True)
class Schedule:
    name: ScheduleName | Shrinking
    peak: float
    warmup_steps: int
    total_steps: int
    decay_share: float
    epoch_steps: int = 1
    epoch_decay: float = 1.0
    restarts: bool = False  # Whether it begins again with each epoch.
    # For `anneal`: the rates of the epochs before it begins, over the peak.
    shares: tuple[float, ...] = ()
    shrink: float = 1.0

    @classmethod
    def of(cls, section: OptimSection, total_steps: int, epoch_steps: int = 1) -> Self:
        assert section.lr is not None and section.warmup is not None, "the recipe is not resolved"
        restarts = section.cycle == "epoch"
        span = epoch_steps if restarts else total_steps
        warmup = round(section.warmup * span if section.warmup < 1 else section.warmup)
        epochs = epoch_steps, section.epoch_decay, restarts
        peak = section.lr
        if section.schedule == "noam":  # It is `inverse_sqrt`, with its peak given in other terms.
            assert section.width is not None, "the recipe is not resolved"
            peak /= math.sqrt(section.width * max(1, warmup))
        listed = [1.0, *(rate / peak for rate in section.epoch_rates or ())]
        before = (section.anneal_from or 1) - 1
        shares = tuple(listed[min(n, len(listed) - 1)] for n in range(before))
        shape = section.schedule, peak, warmup, total_steps, section.decay_share
        return cls(*shape, *epochs, shares, section.shrink if section.anneal_from else 1.0)

    def rate(self, step: int) -> float:
        """The rate of update `step`, counted from 1."""
        epoch, within = divmod(step - 1, self.epoch_steps)
        place = (within + 1, self.epoch_steps) if self.restarts else (step, self.total_steps)
        early = self.shares[: epoch + 1]
        annealed = (early[-1] if early else 1.0) * self.shrink ** (epoch + 1 - len(early))
        return self._rate(*place) * self.epoch_decay**epoch * annealed

    def continues(self, other: "Schedule", steps_done: int) -> bool:
        """Whether the two gave the same rates to the updates made so far."""
        return self == other or (
            steps_done <= self.total_steps
            and all(self.rate(step) == other.rate(step) for step in range(1, steps_done + 1))
        )

    def _rate(self, step: int, span: int) -> float:
        """Warm-up reaches the peak at its last update. Decay would reach zero one update after the
        span, so that no update is wasted on a rate of zero."""
        warmup = self.warmup_steps
        if self.name == "one_cycle":
            top = max(1, warmup)
            end = _ONE_CYCLE_ENDS[step > top]
            way = (top - step) / max(1, top - 1) if step <= top else (step - top) / (span - top)
            return self.peak * (1 + (end - 1) * way)
        if step <= warmup:
            return self.peak * step / warmup
        if self.name in ("constant", "plateau", "anneal"):
            return self.peak
        if self.name in ("inverse_sqrt", "noam"):
            return self.peak * math.sqrt(max(1, warmup) / step)
        decay_steps = span - warmup
        if self.name == "wsd":
            decay_steps = min(decay_steps, round(self.decay_share * span))
        left = min(1.0, (span - step + 1) / max(1, decay_steps))
        return self.peak * (math.sin(left * math.pi / 2) ** 2 if self.name == "cosine" else left)
