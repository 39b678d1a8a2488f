"""All that changes during a run, besides weights and optimiser state.

Checkpoints store these classes by field name, so renaming a field needs a migration.
"""

import math
from collections.abc import Mapping

from pydantic import BaseModel

from seqmill.core.model_record import Environment, ModelIdentity
from seqmill.utils.numbers import Count, CountOrZero, Layers

_PLATEAU_MARGIN = 1e-4  # A loss must fall by this share to count as better, as in fairseq.


class MetricSums(BaseModel):
    """The running sums of some metrics with their counts, to be divided once at the end."""

    model_config = {"ser_json_inf_nan": "constants"}

    sums: dict[str, float] = {}
    counts: dict[str, int] = {}

    def add(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> None:
        """Add a batch's sums, and the number of things that each of them is a sum over."""
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + counts[name]

    def means(self) -> dict[str, float]:
        """Return each sum divided by its count."""
        return {name: value / max(1, self.counts[name]) for name, value in self.sums.items()}


class LogWindow(BaseModel):
    """The totals of the updates since the last training row was logged."""

    tally: MetricSums = MetricSums()
    updates: CountOrZero = 0
    skipped: CountOrZero = 0  # The batches whose gradient was not finite.
    overflows: CountOrZero = 0  # The times that fp16's loss scale was halved.
    clipped: CountOrZero = 0  # The updates whose gradient was clipped.
    tokens: int = 0
    examples: int = 0
    norm_sum: float = 0.0  # The sum of the updates' gradient norms, before clipping.
    seconds: float = 0.0
    rate: float = 0.0  # The learning rate of the last update.
    norms: dict[str, float] = {}  # Each parameter's gradient norm, when it was last measured.


class Start(BaseModel):
    """The weights that a run began with: how far they had been trained, and how they scored."""

    # Whether they may be kept as the best model, which random weights and a new head may not.
    is_candidate: bool = False
    positions: CountOrZero = 0  # The number of learnt positions that they had been trained on.
    # Their metrics on each stage's validation sets, once a run with `model.init` has them.
    metrics: list[dict[str, float]] = []
    origin: ModelIdentity | None = None  # The model that `model.init` named.


class BestValidation(BaseModel):
    """The best validation so far, and the count that early stopping goes by."""

    step: CountOrZero | None = None
    metrics: dict[str, float] = {}
    # The score that a scheduled validation must beat, negated if a lower metric is better.
    bar: float | None = None
    stale: CountOrZero = 0  # The scheduled validations since one beat it.
    # While the model is that of a shorter run, from which this one went back, that run's length.
    # `step` then counts that run's updates, and is None if it did not validate.
    shorter_run: Count | None = None

    def is_at(self, step: int) -> bool:
        """Return whether the best model is the one that the run has after update `step`."""
        return self.step == step and self.shorter_run is None

    def consider(
        self,
        step: int,
        metrics: dict[str, float],
        metric: str,
        higher_is_better: bool,
        is_scheduled: bool = True,
    ) -> None:
        """Take in the validation after update `step`, which is judged by `metrics[metric]`.

        On a tie the later model wins, having trained for longer, but patience still drains. A tie
        with the start or with a shorter run goes by the loss. The extra validation at a run's end
        is not scheduled. It leaves patience alone, so that the run stops where it would have done
        if it is lengthened.
        """
        sign = 1 if higher_is_better else -1
        score = sign * metrics[metric]
        if is_scheduled:
            if math.isfinite(score) and (self.bar is None or score > self.bar):
                self.bar = score
                self.stale = 0
            else:
                self.stale += 1
        best_score = -math.inf if self.step is None else sign * self.metrics[metric]
        is_own = self.step != 0 and self.shorter_run is None
        wins_a_tie = is_own or metrics.get("loss", 0) < self.metrics.get("loss", 0)
        if math.isfinite(score) and (score > best_score or (score == best_score and wins_a_tie)):
            self.step = step
            self.metrics = metrics
            self.shorter_run = None


class ShorterRun(BaseModel):
    """What a run was before it went back to train for longer."""

    total_steps: Count  # Its length.
    step: Count  # The updates that it had made.
    went_back_to: Count  # The last of those that the longer run shares.


class Plateau(BaseModel):
    """The state of the `plateau` schedule, which shrinks the learning rate when the loss stalls."""

    factor: float = 1.0  # The learning rate is multiplied by this.
    best: float | None = None  # The lowest validation loss so far.

    def consider(self, loss: float, shrink: float) -> None:
        """Take in a validation's loss, and multiply `factor` by `shrink` unless it is the best."""
        is_better = self.best is None or loss < self.best - _PLATEAU_MARGIN * abs(self.best)
        if math.isfinite(loss) and is_better:
            self.best = loss
        else:
            self.factor *= shrink


class TrainState(BaseModel):
    """The counters and running figures from which a run goes on exactly where it stopped."""

    step: CountOrZero = 0  # The updates applied.
    batches: CountOrZero = 0  # The batches drawn. A skipped update advances only this.
    skipped_in_a_row: CountOrZero = 0
    validated_step: CountOrZero = 0  # The update after which the latest validation was made.
    scores: dict[str, float] = {}  # That validation's metrics.
    signatures: dict[str, str] = {}  # Their scorers' settings, which only the main process has.
    environments: list[Environment] = []  # Only the main process adds to these.
    micro_tokens: Count  # The micro-batch size, which falls when memory runs out.
    split: list[Layers] | None = None  # The number of layers in each pipeline stage.
    loss_scale: float = 2.0**14  # Only fp16 scales the loss.
    steps_at_scale: CountOrZero = 0  # The updates since the loss scale last changed.
    metrics_bytes: int = 0  # The size of metrics.jsonl when this state was saved.
    interval: LogWindow = LogWindow()
    start: Start | None = None  # Runs of format 1 kept no record of it.
    best: BestValidation = BestValidation()  # The best of the stage that was validated last.
    plateau: Plateau = Plateau()
    shorter_runs: list[ShorterRun] = []  # One for each time that the run went back, oldest first.

    @property
    def has_just_gone_back(self) -> bool:
        """Whether the run stands at the update to which it last went back."""
        return bool(self.shorter_runs) and self.shorter_runs[-1].went_back_to == self.step

    @property
    def has_the_runs_model(self) -> bool:
        """Whether this update's weights belong in `model/`, as the best or else the latest."""
        return self.best.step in (None, self.step) and self.best.shorter_run is None
