"""Scoring a model on a set of examples, each exactly once, shared among the processes."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from seqmill.core.task import Examples, Sample
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.inference.evaluation import Sets
from seqmill.parallel.reduction import reduce_named
from seqmill.parallel.strategy import Strategy
from seqmill.recipe.schema import Recipe
from seqmill.training.prefetch import LocalBatch, make_local_batch
from seqmill.training.state import MetricSums
from seqmill.utils.messages import quiet


class Validation(NamedTuple):
    """Every process has the metrics, and the leader the rest."""

    metrics: dict[str, float]  # With named sets, each one's as `name/metric` after their means.
    reports: dict[str, str]  # By the ending of their file's name.
    samples: dict[str, list[Sample]]  # By set.


def validate(
    strategy: Strategy,
    sets: Sets,
    recipe: Recipe,
    micro_tokens: int,
    between_batches: Callable[[], None] = lambda: None,
) -> Validation:
    """`between_batches` may raise, to abandon the work."""
    task, hardware, found = strategy.task, strategy.hardware, Validation({}, {}, {})

    def judge(name: str, outputs: list[Any]) -> dict[str, float]:
        if model is not None:
            with torch.no_grad(), hardware.autocast(), quiet():
                found.samples[name] = task.samples(model, sets[name], outputs, hardware)
        if not task.decodes:
            return {}
        for ending, text in task.reports(sets[name], outputs).items():
            found.reports[f"{name}.{ending}" if name else ending] = text
        return task.judge(sets[name], outputs)

    each = {}
    with strategy.evaluation() as model:
        for name, examples in sets.items():
            sums, outputs = _pass(strategy, model, examples, recipe, micro_tokens, between_batches)
            each[name] = sums | strategy.group.run_on_main(partial(judge, name, outputs))
    for metric in next(iter(each.values())):
        found.metrics[metric] = fmean(own[metric] for own in each.values() if metric in own)
    for name in filter(None, each):
        found.metrics.update({f"{name}/{metric}": x for metric, x in each[name].items()})
    return found


def _pass(
    strategy: Strategy,
    model: Any,
    examples: Examples,
    recipe: Recipe,
    micro_tokens: int,
    between_batches: Callable[[], None],
) -> tuple[dict[str, float], list[Any]]:
    """The metrics that are sums, and each example's output if the task decodes."""
    task, group, hardware = strategy.task, strategy.group, strategy.hardware
    tally, outputs = MetricSums(), list[tuple[int, Any]]()
    for ids in make_micro_batches(
        np.arange(len(examples)), examples.costs, micro_tokens * group.world_size
    ):
        between_batches()
        if task.validates_losses:
            _add_losses(
                tally, strategy, make_local_batch(strategy, examples, ids, None, micro_tokens)
            )
        if task.decodes and len(own := ids[group.rank :: group.world_size]):
            with torch.no_grad(), hardware.autocast():
                predictions = task.predict(model, examples, own, recipe, hardware)
            outputs += zip(own.tolist(), predictions, strict=True)
    metrics = task.finalize_metrics(tally.means()) if task.validates_losses else {}
    by_example = dict(pair for part in group.all_gather_json(outputs) for pair in part)
    return metrics, [by_example[index] for index in sorted(by_example)]


def _add_losses(tally: MetricSums, strategy: Strategy, local_batch: LocalBatch) -> None:
    """Evaluate this process's micro-batches, and add all the processes' sums to `tally`."""
    device_sums = strategy.evaluate(local_batch.micro_batches)
    sums = {name: float(value) for name, value in device_sums.items()}
    totals = reduce_named(strategy.group, sums, local_batch.counts)
    tally.add(totals.sums, totals.counts)
