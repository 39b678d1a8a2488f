"""The rows of figures that a run logs. `docs/formats.md` describes their fields."""

import math
from typing import Any

from seqmill.training.setup.prepare import TrainContext

Row = dict[str, Any]

# The fields that the engine writes in each kind of row. All others are the task's metrics.
_ENGINE_FIELDS = {
    "valid": {"split", "step", "epoch", "seconds"},
    "train": {
        *("split", "step", "epoch", "seconds", "lr", "grad_norm", "clipped", "memory_mb"),
        *("updates", "skipped", "tokens", "examples", "loss_scale", "overflows"),
    },
}
_PARAMETER_NORM_PREFIX = "grad_norm/"


def training_row(context: TrainContext) -> Row:
    """Return the row for the updates since the last logged one. Every process must call this."""
    window = context.state.interval
    memory = context.hardware.peak_megabytes()
    if memory:
        memory = float(context.strategy.group.all_gather_floats([memory]).max())
    row = _position(context, "train") | context.task.finalize_metrics(window.tally.means())
    row |= {
        "lr": window.rate,
        "grad_norm": window.norm_sum / window.updates,
        "clipped": window.clipped / window.updates,
        "memory_mb": memory,
    }
    row |= window.model_dump(include={"updates", "skipped", "tokens", "examples", "seconds"})
    row |= {_PARAMETER_NORM_PREFIX + name: norm for name, norm in window.norms.items()}
    if context.hardware.precision == "fp16":
        row |= {"loss_scale": context.state.loss_scale, "overflows": window.overflows}
    return row


def validation_row(context: TrainContext, metrics: dict[str, float], seconds: float) -> Row:
    """Return the row for a validation that gave `metrics` and took `seconds`."""
    return _position(context, "valid") | metrics | {"seconds": seconds}


def task_metrics(row: Row) -> dict[str, float]:
    """Return the figures of a row that come from the task, such as its loss."""
    engine_fields = _ENGINE_FIELDS[row["split"]]
    return {
        name: value
        for name, value in row.items()
        if name not in engine_fields and not name.startswith(_PARAMETER_NORM_PREFIX)
    }


def with_finite_values(row: Row) -> Row:
    """Return a copy of a row with None for NaN and infinity, which JSON cannot hold."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def _position(context: TrainContext, split: str) -> Row:
    """Return the fields that begin every row, and say how far the run has come."""
    epoch = round(context.stages.epochs_in(context.state.batches), 4)
    return {"split": split, "step": context.state.step, "epoch": epoch}
