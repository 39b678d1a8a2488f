"""Scoring a model on a set of examples, each exactly once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from seqmill.data.plan import split
from seqmill.hardware import Hardware
from seqmill.recipe.schema import Recipe
from seqmill.tasks.base import Examples, Task
from seqmill.training.state import Tally


def validate(
    task: Task,
    model: nn.Module,
    examples: Examples,
    recipe: Recipe,
    hardware: Hardware,
    micro_tokens: int,
    between_batches: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """The task's metrics. `between_batches` may raise, to abandon the work."""
    model.eval()
    tally = Tally()
    outputs: list[Any] = [None] * len(examples)
    with torch.no_grad(), hardware.autocast():
        for ids in split(np.arange(len(examples)), examples.costs, micro_tokens):
            between_batches()
            batch = examples.batch(ids, None)
            sums = task.losses(model, hardware.send(batch.inputs))
            tally.add({name: value.item() for name, value in sums.items()}, batch.counts)
            predictions = task.predict(model, examples, ids, recipe, hardware)
            for index, output in zip(ids, predictions, strict=True):
                outputs[index] = output
    return task.summarise(tally.means()) | task.judge(examples, outputs)
