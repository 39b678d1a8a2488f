"""The messages that a run prints before its first update and after its last."""

from seqmill.core.run_folder import RunFolder
from seqmill.inference.evaluation import NO_SLICE
from seqmill.parallel.choose import unused_keys
from seqmill.training.logs.progress import format_metrics
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.stages import StageRun
from seqmill.training.triggers import Triggers
from seqmill.utils.messages import counted, log

_MODEL_KEYS_SHOWN = ("init", "preset", "layers", "width", "heads", "ffn", "dropout")


def announce_start(context: TrainContext, folder: RunFolder) -> None:
    """Describe the model, the stages and the hardware, and warn of settings that will not act."""
    recipe = context.recipe
    _describe_model(context)
    for number, stage_run in enumerate(context.stages.stage_runs, 1):
        stage_name = f"Stage {number}, to length {stage_run.recipe.data.max_length}"
        _describe_stage(stage_name if recipe.stages else "Run", stage_run)
    _describe_validation(context)
    if recipe.log.trace and min(recipe.log.trace) > context.stages.total_steps:
        log.warning("log.trace begins after the end of the run")
    _describe_hardware(context)
    log.info(f"Every setting is in {folder.recipe}")
    if context.state.batches:
        log.info(f"Resuming after update {context.state.step:,}")


def announce_end(context: TrainContext, folder: RunFolder) -> None:
    """Say why the run stopped and, if it has finished, where its report and its model are."""
    step = context.state.step
    triggers = Triggers(context)
    if not triggers.is_finished():
        log.info(f"Saved and stopped after update {step:,}; the same command resumes")
        return
    reason = ""
    if triggers.reached_min_lr():
        reason = " early, as the learning rate reached optim.min_lr,"
    elif triggers.is_out_of_patience():
        reason = f" early, as {context.recipe.valid.metric} stopped improving,"
    log.info(f"The run finished{reason} after update {step:,}")
    log.info(f"Its report is {folder.report}")

    best = context.state.best
    if best.step is None:
        log.info(f"The model is in {folder.model}")
    elif not folder.model.exists():
        log.warning(
            f"{folder.model}, which held the best model, is gone; the last weights are in "
            f"{folder.checkpoints / f'step-{step}'}"
        )
    else:
        which = "last" if context.keeps_last else "best"
        log.info(f"The {which} model, of update {best.step:,}, is in {folder.model}")
        log.info(format_metrics(best.metrics, "Its validation: "))


def _describe_model(context: TrainContext) -> None:
    """Print the model's size and shape, and how much of it is frozen."""
    facts = [f"{context.parameters:,} parameters"]
    for key in _MODEL_KEYS_SHOWN:
        if value := getattr(context.recipe.model, key, None):
            facts.append(f"{key} {value}")
    log.info(f"Model: {', '.join(facts)}")
    if context.frozen:
        log.info(f"model.freeze leaves {context.frozen:,} of them as they are")


def _describe_stage(name: str, stage_run: StageRun) -> None:
    """Print a stage's length, batch size and optimiser, and warn if its warm-up never ends."""
    recipe = stage_run.recipe
    schedule = stage_run.schedule
    limits = {"token": recipe.train.batch_tokens, "example": recipe.train.batch_examples}
    batch_size = " and ".join(counted(limit, unit) for unit, limit in limits.items() if limit)
    epochs = stage_run.sampler.epochs_in(schedule.total_steps)
    log.info(
        f"{name}: {counted(schedule.total_steps, 'update')} of up to {batch_size} "
        f"({epochs:.3g} epochs)"
    )
    log.info(
        f"Optimiser: {recipe.optim.name}, learning rate {schedule.peak:g}, {schedule.name} "
        f"schedule, {counted(schedule.warmup_steps, 'warm-up update')}"
    )
    cycle_steps = schedule.epoch_steps if schedule.restarts else schedule.total_steps
    if schedule.warmup_steps > cycle_steps:
        cycle = recipe.optim.cycle
        log.warning(f"optim.warmup is longer than the {cycle}, so optim.lr will never be reached")


def _describe_validation(context: TrainContext) -> None:
    """Say what stands in for a missing `data.valid`, and warn of validations that never come."""
    recipe = context.recipe
    validates = any(stage_run.valid for stage_run in context.stages.stage_runs)
    if recipe.data.validation_sets() and not recipe.data.valid.given:
        if validates:
            log.info(
                "There is no data.valid, so a slice of the training data is held out to validate on"
            )
        else:
            log.info(f"Not validating: {NO_SLICE}")
    if recipe.optim.schedule == "plateau" and not validates:
        log.warning(
            "optim.schedule=plateau goes by data.valid; without it the learning rate stays as it is"
        )
    if recipe.valid.at and max(recipe.valid.at) > context.stages.total_steps:
        log.warning("valid.at lists updates after the end of the run")


def _describe_hardware(context: TrainContext) -> None:
    """Print the device and the parallel layout, and warn of `parallel.*` keys that it ignores."""
    section = context.recipe.parallel
    processes = context.identity.processes
    micro_tokens = context.state.micro_tokens
    log.info(f"Hardware: {context.hardware}, micro-batches of up to {micro_tokens:,} tokens")
    if processes > 1:
        layout = f"parallel.strategy={section.strategy}"
        if split := context.strategy.split:
            layout += f", parallel.split={','.join(map(str, split))}"
        log.info(f"Processes: {processes} like that, {layout}")
    if unused := unused_keys(section, processes):
        where = f"under parallel.strategy={section.strategy}" if processes > 1 else "in one process"
        log.warning(f"{', '.join(unused)}: unused {where}")
