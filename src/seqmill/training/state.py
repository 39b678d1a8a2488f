"""All that changes during a run, besides weights and optimiser state."""

import math
from collections.abc import Mapping

from pydantic import BaseModel

_MARGIN = 1e-4  # The share by which a loss must fall to count as better, as in fairseq.


class MetricSums(BaseModel):
    """Sums with their counts, to be divided once."""

    model_config = {"ser_json_inf_nan": "constants"}

    sums: dict[str, float] = {}
    counts: dict[str, int] = {}

    def add(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + counts[name]

    def means(self) -> dict[str, float]:
        return {name: value / max(1, self.counts[name]) for name, value in self.sums.items()}


class LogWindow(BaseModel):
    """The updates since the last training row."""

    tally: MetricSums = MetricSums()
    updates: int = 0
    skipped: int = 0
    overflows: int = 0
    clipped: int = 0
    tokens: int = 0
    examples: int = 0
    norm_sum: float = 0.0
    seconds: float = 0.0
    rate: float = 0.0  # Of the last update.
    norms: dict[str, float] = {}  # By parameter, in the last update that was asked for them.


class BestValidation(BaseModel):
    """The best validation so far."""

    step: int | None = None
    metrics: dict[str, float] = {}
    bar: float | None = None  # What a validation must beat to count as an improvement.
    stale: int = 0  # Validations since one did.

    def consider(
        self, step: int, metrics: dict[str, float], name: str, higher: bool, regular: bool = True
    ) -> None:
        """On a tie the later model wins, having trained for longer, but patience still drains.

        The extra validation at a run's end is not `regular`. It leaves patience alone, so that the
        run stops where it would have done if it is lengthened.
        """
        sign = 1 if higher else -1
        value = sign * metrics[name]
        if regular:
            improved = math.isfinite(value) and (self.bar is None or value > self.bar)
            self.bar, self.stale = (value, 0) if improved else (self.bar, self.stale + 1)
        if math.isfinite(value) and (self.step is None or value >= sign * self.metrics[name]):
            self.step, self.metrics = step, metrics


class Plateau(BaseModel):
    """How far the `plateau` schedule has shrunk the rate."""

    factor: float = 1.0
    best: float | None = None

    def consider(self, loss: float, shrink: float) -> None:
        if math.isfinite(loss) and (
            self.best is None or loss < self.best - _MARGIN * abs(self.best)
        ):
            self.best = loss
        else:
            self.factor *= shrink


class TrainState(BaseModel):
    step: int = 0  # Updates applied.
    batches: int = 0  # Batches drawn. A skipped update advances only this.
    skipped_in_a_row: int = 0
    validated_step: int = 0
    micro_tokens: int
    split: list[int] | None = None  # The parts in each pipeline stage.
    loss_scale: float = 2.0**14  # Used in fp16 alone.
    steps_at_scale: int = 0
    metrics_bytes: int = 0  # How much of metrics.jsonl this state has written.
    interval: LogWindow = LogWindow()
    best: BestValidation = BestValidation()
    plateau: Plateau = Plateau()
