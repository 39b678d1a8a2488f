"""Scoring a model on a set of examples, each exactly once, shared among the processes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from seqmill.data.plan import split
from seqmill.parallel.strategy import Strategy
from seqmill.recipe.schema import Recipe
from seqmill.tasks.base import Examples
from seqmill.training.feed import Work, share_of
from seqmill.training.state import Tally


def validate(
    strategy: Strategy,
    examples: Examples,
    recipe: Recipe,
    micro_tokens: int,
    between_batches: Callable[[], None] = lambda: None,
    keep: Callable[[str, str], None] = lambda ending, text: None,
) -> dict[str, float]:
    """The task's metrics, in every process. `between_batches` may raise, to abandon the work.

    The leader passes the task's `reports` to `keep`.
    """
    task, group, hardware = strategy.task, strategy.group, strategy.hardware
    tally, outputs = Tally(), list[tuple[int, Any]]()
    with strategy.evaluation() as model:
        for ids in split(np.arange(len(examples)), examples.costs, micro_tokens * group.size):
            between_batches()
            if task.validates_losses:
                _add_losses(tally, strategy, share_of(strategy, examples, ids, None, micro_tokens))
            if task.decodes and len(own := ids[group.rank :: group.size]):
                with torch.no_grad(), hardware.autocast():
                    predictions = task.predict(model, examples, own, recipe, hardware)
                outputs += zip(own.tolist(), predictions, strict=True)
    metrics = task.summarise(tally.means()) if task.validates_losses else {}
    if task.decodes:
        by_example = dict(pair for part in group.gather(outputs) for pair in part)
        in_order = [by_example[index] for index in range(len(examples))]

        def judge() -> dict[str, float]:
            for ending, text in task.reports(examples, in_order).items():
                keep(ending, text)
            return task.judge(examples, in_order)

        metrics |= group.lead(judge)
    return metrics


def _add_losses(tally: Tally, strategy: Strategy, work: Work) -> None:
    sums = strategy.evaluate(work.batches)
    values = [float(sums.get(name, 0)) for name in work.counts]
    given = [name in sums for name in work.counts]
    table = strategy.group.collect([*values, *work.counts.values(), *given]).sum(0).reshape(3, -1)
    tally.add(
        {name: float(table[0, n]) for n, name in enumerate(work.counts) if table[2, n]},
        dict(zip(work.counts, map(int, table[1]), strict=True)),
    )
