"""`seqmill.train`: one run, from its settings to its folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmill.errors import InputError
from seqmill.hardware import keep_freed_memory
from seqmill.messages import counted, log
from seqmill.recipe import sources
from seqmill.training.checkpoints import Checkpoints
from seqmill.training.display import describe
from seqmill.training.job import Job, assemble, read_request
from seqmill.training.loop import Loop
from seqmill.training.run_folder import RECIPE, claim
from seqmill.training.stopping import Stop


@dataclass(frozen=True)
class Run:
    """Where a run stands when `train` returns."""

    path: Path
    step: int  # Updates made.
    finished: bool  # False if `train.minutes` stopped it.
    metrics: dict[str, float]  # The validation of the best model; empty if there was none.


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Train a model, or resume training it.

    `recipe` is a YAML file or a mapping, and `overrides` are laid over it. Mappings may be nested
    or use dotted keys. Raises `InputError`, before the first update, if anything cannot be used.
    """
    if isinstance(recipe, str | os.PathLike):
        settings = sources.from_file(Path(recipe))
    else:
        settings = sources.from_mapping(recipe or {})
    request = read_request(sources.merged(settings, sources.from_mapping(overrides or {})))
    stop = Stop(request.recipe.train.minutes)
    keep_freed_memory()
    with claim(request.out) as folder:
        checkpoints = Checkpoints(folder.checkpoints)
        if checkpoints.newest is None and folder.model.exists():
            raise InputError(
                f"out={request.out} holds a trained model but no checkpoint to resume from; "
                f"choose a new out, and to start from that model add model.init={request.out}"
            )
        job = assemble(request, folder.cache, checkpoints.newest)
        loop = Loop(job, folder, checkpoints)
        if checkpoints.newest is not None:
            checkpoints.drop_damaged()
            loop.settle(checkpoints.newest)
        if not loop.finished():
            folder.write_recipe(job.recipe)
            _announce(job, folder.path)
            with stop:
                loop.run(stop)
        _conclude(loop)
    stop.pass_on()
    return Run(request.out, job.state.step, loop.finished(), job.state.best.metrics)


def _announce(job: Job, out: Path) -> None:
    recipe, schedule = job.recipe, job.schedule
    parameters = sum(p.numel() for p in job.strategy.whole_model().parameters())
    keys = ("init", "preset", "layers", "width", "heads", "ffn", "dropout")
    shape = [f"{key} {value}" for key in keys if (value := getattr(recipe.model, key, None))]
    log.info(f"Model: {', '.join([f'{parameters:,} parameters', *shape])}")
    limits = {"token": recipe.train.batch_tokens, "example": recipe.train.batch_examples}
    size = " and ".join(counted(limit, unit) for unit, limit in limits.items() if limit)
    log.info(
        f"Run: {counted(schedule.total_steps, 'update')} of up to {size} "
        f"({job.plan.epochs_in(schedule.total_steps):.3g} epochs); {recipe.optim.name} at rate "
        f"{schedule.peak:g}, {schedule.name} schedule, {schedule.warmup_steps:,} to warm up"
    )
    log.info(f"Hardware: {job.hardware}, micro-batches of up to {job.state.micro_tokens:,} tokens")
    log.info(f"Every setting is in {out / RECIPE}")
    if job.state.batches:
        log.info(f"Resuming after update {job.state.step:,}")


def _conclude(loop: Loop) -> None:
    state, best = loop.state, loop.state.best
    if not loop.finished():
        log.info(f"Saved and stopped after update {state.step:,}; the same command resumes")
        return
    early = f" early, as {loop.recipe.valid.metric} stopped improving," * loop.out_of_patience()
    log.info(f"The run finished{early} after update {state.step:,}")
    if best.step is None:
        log.info(f"The model is in {loop.folder.model}")
    else:
        log.info(f"The best model, of update {best.step:,}, is in {loop.folder.model}")
        log.info(f"Its validation: {describe(best.metrics)}")
