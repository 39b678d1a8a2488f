"""The rows of `metrics.jsonl`."""

from seqmill.training.logs.metrics import Row
from seqmill.training.setup.prepare import TrainContext


def training_row(context: TrainContext, figures: dict[str, float]) -> Row:
    """Of the updates since the last one, with the task's own figures. Collective."""
    interval, memory = context.state.interval, context.hardware.peak_megabytes()
    row = _row(context, "train") | figures
    row |= {
        "lr": interval.rate,
        "grad_norm": interval.norm_sum / interval.updates,
        "clipped": interval.clipped / interval.updates,
        "memory_mb": memory and float(context.strategy.group.all_gather_floats([memory]).max()),
    }
    row |= interval.model_dump(include={"updates", "skipped", "tokens", "examples", "seconds"})
    row |= {f"grad_norm/{name}": norm for name, norm in interval.norms.items()}
    if context.hardware.precision == "fp16":
        row |= {"loss_scale": context.state.loss_scale, "overflows": interval.overflows}
    return row


def validation_row(context: TrainContext, metrics: dict[str, float], seconds: float) -> Row:
    return _row(context, "valid") | metrics | {"seconds": seconds}


def _row(context: TrainContext, split: str) -> Row:
    epoch = round(context.stages.epochs_in(context.state.batches), 4)
    return {"split": split, "step": context.state.step, "epoch": epoch}
