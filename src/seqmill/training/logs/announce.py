"""The messages that a run prints before its first update and after its last."""

from seqmill.core.lora.config import Lora
from seqmill.core.run_folder import RunFolder
from seqmill.inference.evaluation import NO_SLICE
from seqmill.parallel.threaded import Threaded
from seqmill.recipe.schema import USUAL_WEIGHT_DECAY
from seqmill.training.logs.progress import format_metrics
from seqmill.training.setup.lengthening import kept_defaults
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.stages import StageRun
from seqmill.training.triggers import Triggers
from seqmill.utils.messages import counted, first_few, log

_MODEL_KEYS_SHOWN = ("init", "preset", "layers", "width", "heads", "ffn", "dropout")


def announce_start(context: TrainContext, folder: RunFolder) -> None:
    """Describe the model, the stages and the hardware, and say where the settings are."""
    recipe = context.recipe
    _describe_model(context)
    for number, stage_run in enumerate(context.stages.stage_runs, 1):
        stage_name = f"Stage {number}, to length {stage_run.recipe.data.max_length}"
        _describe_stage(stage_name if recipe.stages else "Run", stage_run)
    _describe_validation(context)
    _describe_hardware(context)
    _describe_fast_paths(context)
    log.info(f"Every setting is in {folder.recipe}")
    _describe_new_length(context, folder)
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
    section = context.recipe.train
    if not reason and section.steps and section.epochs:
        limit = "train.steps" if step == section.steps else "train.epochs"
        log.info(f"Of train.steps and train.epochs the shorter holds, which is {limit}")
    log.info(f"Its report is {folder.report}")
    if len(context.stages.stage_runs) > 1 and context.state.start:
        log.info(f"The best model of each earlier stage is in {folder.snapshots / 'stage-N'}")
    _describe_kept_model(context, folder)


def _describe_new_length(context: TrainContext, folder: RunFolder) -> None:
    """Say where a run whose length has changed goes on from, and which unbroken run it equals."""
    state = context.state
    total_steps = context.stages.total_steps
    if state.has_just_gone_back:
        shorter = state.shorter_runs[-1]
        log.info(
            f"Training for longer: going back from update {shorter.step:,} to {state.step:,}, "
            "before the learning rate decayed"
        )
        until = "the run ends" if context.keeps_last or not state.best.metrics else "it is beaten"
        log.info(
            f"The shorter run is in {folder.shorter_run(shorter.total_steps).path}, and its model "
            f"stays in {folder.model} until {until}"
        )
    elif context.checkpoint is None or context.checkpoint.identity.total_steps == total_steps:
        return
    first_stage = context.stages.stage_runs[0]
    if kept := kept_defaults(context.recipe, context.identity, first_stage, context.model):
        settings = " ".join(f"{key}={value}" for key, value in kept.items())
        log.info(
            "The run keeps the values that it began with; "
            f"an unbroken run of {total_steps:,} updates is the same with {settings}"
        )


def _describe_kept_model(context: TrainContext, folder: RunFolder) -> None:
    """Say which model a finished run has kept, and how it scores beside the run's start."""
    best = context.state.best
    if best.step is None:
        log.info(f"The model is in {folder.model}")
        return
    if not folder.model.exists():
        log.warning(
            f"{folder.model}, which held the best model, is gone; the last weights are in "
            f"{folder.checkpoints / f'step-{context.state.step}'}"
        )
        return
    if best.step == 0:
        log.warning(
            f"No update beat the start by {context.recipe.valid.metric}, so {folder.model} keeps "
            "the weights of model.init, as they were at update 0"
        )
    elif best.shorter_run is not None:
        log.warning(
            f"No update beat the run of {best.shorter_run:,} updates by "
            f"{context.recipe.valid.metric}, so {folder.model} keeps its model; the last weights "
            f"are in {folder.checkpoints / f'step-{context.state.step}'}"
        )
    else:
        which = "last" if context.keeps_last else "best"
        log.info(f"The {which} model, of update {best.step:,}, is in {folder.model}")
    start = context.state.start
    start_metrics = start.metrics[-1] if start and start.metrics else {}
    if best.step == 0 or not start_metrics:
        log.info(format_metrics(best.metrics, "Its validation: "))
        return
    log.info("Its validation, against the start:")
    for name, value in best.metrics.items():
        line = format_metrics({name: value}, "  ")
        if start_metrics.get(name, value) != value:
            line += f", from {start_metrics[name]:.4g} ({value - start_metrics[name]:+.4g})"
        log.info(line)


def _describe_model(context: TrainContext) -> None:
    """Print the model's size and shape, and how much of it is frozen."""
    facts = [f"{context.parameters:,} parameters"]
    for key in _MODEL_KEYS_SHOWN:
        if value := getattr(context.recipe.model, key, None):
            facts.append(f"{key} {value}")
    log.info(f"Model: {', '.join(facts)}")
    if context.adapted is not None:
        _describe_adapters(context, context.adapted.lora)
    elif context.frozen:
        log.info(f"model.freeze leaves {context.frozen:,} of them as they are")


def _describe_adapters(context: TrainContext, lora: Lora) -> None:
    """Print what a LoRA run trains."""
    section = context.recipe.model.lora
    names = [adapter.name for adapters in lora.layers.values() for adapter in adapters]
    kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    trained = context.parameters - context.frozen
    log.info(
        f"LoRA: {counted(len(names), 'adapter')} on {kinds}; rank {section.rank}, alpha "
        f"{section.alpha:g}; {trained:,} parameters are trained "
        f"({trained / context.parameters:.2%})"
    )
    if modules := list(dict.fromkeys(name.rpartition(".")[0] or name for name in lora.whole)):
        log.info(f"Stored whole, since the base lacks them: {first_few(modules[:3], len(modules))}")


def _describe_stage(name: str, stage_run: StageRun) -> None:
    """Print a stage's length, batch size and optimiser."""
    recipe = stage_run.recipe
    schedule = stage_run.schedule
    limits = {"token": recipe.train.batch_tokens, "example": recipe.train.batch_examples}
    batch_size = " and ".join(counted(limit, unit) for unit, limit in limits.items() if limit)
    epochs = stage_run.sampler.epochs_in(schedule.total_steps)
    log.info(
        f"{name}: {counted(schedule.total_steps, 'update')} of up to {batch_size} "
        f"({epochs:.3g} epochs)"
    )
    is_usual = recipe.optim.weight_decay == USUAL_WEIGHT_DECAY
    decay = "" if is_usual else f", weight decay {recipe.optim.weight_decay:g}"
    log.info(
        f"Optimiser: {recipe.optim.name}, learning rate {schedule.peak:g}, {schedule.name} "
        f"schedule, {counted(schedule.warmup_steps, 'warm-up update')}{decay}"
    )


def _describe_validation(context: TrainContext) -> None:
    """Say what stands in for a missing `data.valid`, and how each set is scored."""
    recipe = context.recipe
    validates = any(stage_run.valid for stage_run in context.stages.stage_runs)
    if recipe.data.validation_sets() and not recipe.data.valid.given:
        if validates:
            log.info(
                "There is no data.valid, so a slice of the training data is held out to validate on"
            )
        else:
            log.info(f"Not validating: {NO_SLICE}")
    elif context.identity.teachers and not validates:
        log.info("Not validating: there is no data.valid, and a teacher's text is never held out")
    for name, (_, evaluator) in context.stages.stage_runs[0].valid.items():
        if evaluator and evaluator.description:
            log.info(f"Scoring{f' {name}' if name else ''}: {evaluator.description}")


def _describe_hardware(context: TrainContext) -> None:
    """Print the device and the parallel layout."""
    section = context.recipe.parallel
    processes = context.identity.processes
    micro_tokens = context.state.micro_tokens
    hardware = f"{context.hardware}, micro-batches of up to {micro_tokens:,} tokens"
    if isinstance(context.strategy, Threaded):
        lanes = context.strategy.lanes
        hardware += f", {lanes.count} at a time with {counted(lanes.threads, 'thread')} each"
    log.info(f"Hardware: {hardware}")
    if processes > 1:
        layout = f"parallel.strategy={section.strategy}"
        if split := context.strategy.split:
            layout += f", parallel.split={','.join(map(str, split))}"
        log.info(f"Processes: {processes} like that, {layout}")


def _describe_fast_paths(context: TrainContext) -> None:
    """Say what `train.fixed_shapes` and `train.compile` came to, and warn if one was refused."""
    section = context.recipe.train
    paths = context.fast_paths
    if context.shapes is None:
        if section.fixed_shapes is True or section.compile is True:
            log.warning(f"The run goes on without fixed shapes or compiling, since {paths.reason}")
        elif paths.reason:
            log.info(f"Fixed shapes and compiling are off, since {paths.reason}")
        return
    state = context.state
    capacity = context.shapes.of_batch(state.batches, state.micro_tokens).capacity
    sides = f"{capacity.source:,} source and {capacity.tokens:,} target"
    facts = [f"micro-batches of {sides if capacity.source else f'{capacity.tokens:,}'} tokens"]
    if context.hardware.device.type == "cuda" and context.strategy.steps_on_device:
        facts.append("updates are replayed as CUDA graphs")
    if paths.compile:
        facts.append("the first update compiles the model, which takes a while")
    elif paths.reason:
        facts.append(f"no compiling, since {paths.reason}")
    log.info(f"Fixed shapes: {'; '.join(facts)}")
