"""What a run says as it begins and ends."""

from pathlib import Path

from seqmill.core.run_folder import RECIPE
from seqmill.inference.evaluation import NO_SLICE
from seqmill.parallel.choose import idle_keys
from seqmill.training.logs.progress import format_metrics
from seqmill.training.loop import Loop
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.stages import StageRun
from seqmill.utils.messages import counted, log


def announce(context: TrainContext, out: Path) -> None:
    recipe = context.recipe
    keys = ("init", "preset", "layers", "width", "heads", "ffn", "dropout")
    shape = [f"{key} {value}" for key in keys if (value := getattr(recipe.model, key, None))]
    log.info(f"Model: {', '.join([f'{context.parameters:,} parameters', *shape])}")
    if context.frozen:
        log.info(f"model.freeze leaves {context.frozen:,} of them as they are")
    for number, stage_run in enumerate(context.stages.stage_runs, 1):
        stage = f"Stage {number}, to length {stage_run.recipe.data.max_length}"
        _announce_leg(stage if recipe.stages else "Run", stage_run)
    sets = any(stage_run.valid for stage_run in context.stages.stage_runs)
    if recipe.data.validation_sets() and not recipe.data.valid.given:
        spared = "a slice of the training data is held out to validate on"
        log.info(f"There is no data.valid, so {spared}" if sets else f"Not validating: {NO_SLICE}")
    if recipe.optim.schedule == "plateau" and not sets:
        log.warning("optim.schedule=plateau goes by data.valid; without it the rate stays as it is")
    if max(recipe.valid.at or [0]) > context.stages.total_steps:
        log.warning("valid.at lists updates after the end of the run")
    if min(recipe.log.trace or [0]) > context.stages.total_steps:
        log.warning("log.trace begins after the end of the run")
    log.info(
        f"Hardware: {context.hardware}, micro-batches of up to {context.state.micro_tokens:,} tokens"
    )
    if (processes := context.identity.processes) > 1:
        split = context.strategy.split
        stages = f", parallel.split={','.join(map(str, split))}" if split else ""
        how = f"parallel.strategy={recipe.parallel.strategy}{stages}"
        log.info(f"Processes: {processes} like that, {how}")
    if idle := idle_keys(recipe.parallel, processes):
        where = f"under parallel.strategy={recipe.parallel.strategy}"
        log.warning(f"{', '.join(idle)}: unused {where if processes > 1 else 'in one process'}")
    log.info(f"Every setting is in {out / RECIPE}")
    if context.state.batches:
        log.info(f"Resuming after update {context.state.step:,}")


def _announce_leg(name: str, stage_run: StageRun) -> None:
    recipe, schedule = stage_run.recipe, stage_run.schedule
    limits = {"token": recipe.train.batch_tokens, "example": recipe.train.batch_examples}
    size = " and ".join(counted(limit, unit) for unit, limit in limits.items() if limit)
    log.info(
        f"{name}: {counted(schedule.total_steps, 'update')} of up to {size} "
        f"({stage_run.sampler.epochs_in(schedule.total_steps):.3g} epochs); {recipe.optim.name} at rate "
        f"{schedule.peak:g}, {schedule.name} schedule, {schedule.warmup_steps:,} to warm up"
    )
    if schedule.warmup_steps > (
        schedule.epoch_steps if schedule.restarts else schedule.total_steps
    ):
        span = recipe.optim.cycle
        log.warning(f"optim.warmup is longer than the {span}, so optim.lr will never be reached")


def conclude(loop: Loop) -> None:
    state, best = loop.state, loop.state.best
    if not loop.due.finished():
        log.info(f"Saved and stopped after update {state.step:,}; the same command resumes")
        return
    early = f" early, as {loop.recipe.valid.metric} stopped improving," * loop.due.out_of_patience()
    early = " early, as the rate reached optim.min_lr," if loop.due.out_of_rate() else early
    log.info(f"The run finished{early} after update {state.step:,}")
    log.info(f"Its report is {loop.folder.report}")
    if best.step is None:
        log.info(f"The model is in {loop.folder.model}")
    elif not loop.folder.model.exists():
        log.warning(
            f"{loop.folder.model}, which held the best model, is gone; the last weights are in "
            f"{loop.folder.checkpoints / f'step-{state.step}'}"
        )
    else:
        kept = "last" if loop.context.task.keeps_last else "best"
        log.info(f"The {kept} model, of update {best.step:,}, is in {loop.folder.model}")
        log.info(f"Its validation: {format_metrics(best.metrics)}")
