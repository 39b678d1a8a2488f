"""Validating during a run, with the work shared among its processes."""

from collections.abc import Callable
from typing import Any, TypeVar

from seqmill.core.examples import Examples
from seqmill.core.predictor import Predictor
from seqmill.data.sequences import Ids
from seqmill.inference.evaluation import Evaluation, ValidationSets, Workers, evaluate
from seqmill.parallel.reduction import reduce_named
from seqmill.parallel.strategy import Strategy
from seqmill.training.prefetch import make_local_batch

Value = TypeVar("Value")


def validate(
    strategy: Strategy,
    sets: ValidationSets,
    micro_tokens: int,
    before_batch: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Score the strategy's model on some sets.

    Every process must call this. `before_batch` may raise to stop.
    """
    predicts = any(validation_set.evaluator is not None for validation_set in sets.values())
    with strategy.evaluation(gather=predicts) as model:
        predictor = None if model is None else strategy.task.predictor([model], strategy.hardware)
        return evaluate(_RunWorkers(strategy, predictor, micro_tokens, before_batch), sets)


class _RunWorkers(Workers):
    """The processes of a run, which compute losses through its parallel strategy."""

    def __init__(
        self,
        strategy: Strategy,
        predictor: Predictor | None,
        micro_tokens: int,
        before_batch: Callable[[], None],
    ) -> None:
        super().__init__(strategy.task, predictor, micro_tokens)
        self.rank = strategy.group.rank
        self.world_size = strategy.group.world_size
        self._strategy = strategy
        self._before_batch = before_batch

    def sum_losses(self, examples: Examples, ids: Ids) -> tuple[dict[str, float], dict[str, int]]:
        """Evaluate this rank's share of the examples, and return all ranks' sums and counts."""
        local_batch = make_local_batch(self._strategy, examples, ids, None, self.micro_tokens)
        device_sums = self._strategy.evaluate(local_batch.micro_batches)
        sums = {name: float(value) for name, value in device_sums.items()}
        totals = reduce_named(self._strategy.group, sums, local_batch.counts)
        return totals.sums, totals.counts

    def gather(self, content: Any) -> list[Any]:
        """Return every rank's content, exchanged as JSON."""
        return self._strategy.group.all_gather_json(content)

    def run_on_main(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the main process, and return its result on every rank."""
        return self._strategy.group.run_on_main(work)

    def before_batch(self) -> None:
        """Call the hook that the training loop runs before each validation batch."""
        self._before_batch()
