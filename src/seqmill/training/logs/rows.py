"""The rows of `metrics.jsonl`."""

from seqmill.training.logs.metrics import Row
from seqmill.training.setup.prepare import Job


def training_row(job: Job, figures: dict[str, float]) -> Row:
    """Of the updates since the last one, with the task's own figures. Collective."""
    interval, memory = job.state.interval, job.hardware.peak_megabytes()
    row = _row(job, "train") | figures
    row |= {
        "lr": interval.rate,
        "grad_norm": interval.norm_sum / interval.updates,
        "clipped": interval.clipped / interval.updates,
        "memory_mb": memory and float(job.strategy.group.collect([memory]).max()),
    }
    row |= interval.model_dump(include={"updates", "skipped", "tokens", "examples", "seconds"})
    row |= {f"grad_norm/{name}": norm for name, norm in interval.norms.items()}
    if job.hardware.precision == "fp16":
        row |= {"loss_scale": job.state.loss_scale, "overflows": interval.overflows}
    return row


def validation_row(job: Job, metrics: dict[str, float], seconds: float) -> Row:
    return _row(job, "valid") | metrics | {"seconds": seconds}


def _row(job: Job, split: str) -> Row:
    epoch = round(job.course.epochs_in(job.state.batches), 4)
    return {"split": split, "step": job.state.step, "epoch": epoch}
