"""Everything that a run is made of, assembled from a recipe and checked before update 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from seqmill.core.building import build_meta_model, build_model
from seqmill.core.model_folder import ModelFolder
from seqmill.core.task import Batch, Task
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.sequences import Ids
from seqmill.inference.evaluation import NO_SLICE
from seqmill.parallel.choose import check_layout, strategy_type
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.strategy import Strategy, StrategyArgs
from seqmill.recipe.parse import parse
from seqmill.recipe.schema import Recipe
from seqmill.training.checkpoints import Checkpoint, RunFingerprint
from seqmill.training.prefetch import Prefetcher
from seqmill.training.setup import resume
from seqmill.training.setup.defaults import (
    choose_precision,
    default_batch_and_epochs,
    default_lr_and_intervals,
)
from seqmill.training.setup.freezing import freeze
from seqmill.training.setup.request import Request
from seqmill.training.stages import Stages, build_sampler, build_stages, spanning_stages
from seqmill.training.state import TrainState
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware


@dataclass(frozen=True)
class PreparedRun:
    """What a process can settle alone."""

    recipe: Recipe  # Resolved.
    identity: RunFingerprint
    hardware: Hardware
    task: Task
    model: nn.Module
    parameters: int
    frozen: int
    stages: Stages
    state: TrainState
    checkpoint: Checkpoint | None

    @property
    def keeps_last(self) -> bool:
        """Whether the run keeps its latest model, because no metric says which is best."""
        return self.task.keeps_last

    def sample_ids(self) -> list[Ids]:
        """For measuring: a typical micro-batch, and then ever smaller ones."""
        costs, shares = self.stages.examples.costs, self.identity.processes
        micro_batch_ids = make_micro_batches(
            self.stages.batch(0), costs, self.state.micro_tokens, shares
        )
        ids = micro_batch_ids[len(micro_batch_ids) // 2]
        return [ids[: len(ids) >> n] for n in range(len(ids).bit_length())]

    def samples(self) -> Iterator[Batch]:
        return (self.stages.examples.batch(ids, 0) for ids in self.sample_ids())


@dataclass(frozen=True)
class TrainContext(PreparedRun):
    """The same, once a strategy has taken the model over."""

    strategy: Strategy

    def prefetcher(self) -> Prefetcher:
        return Prefetcher(self.stages, self.recipe.seed, self.strategy)


def prepare(request: Request, default_cache: Path, checkpoint: Checkpoint | None) -> PreparedRun:
    """Prepare the data and the model, afresh or as the checkpoint left them."""
    recipe, hardware = request.recipe, request.hardware
    if checkpoint is not None:
        schema = type(recipe)
        recipe = parse(schema, resume.inherit(request.given, schema, checkpoint.identity))
        resume.check_settings(recipe, checkpoint.identity, resolved=False)
    recipe = spanning_stages(recipe)
    source = checkpoint.path if checkpoint else recipe.model.init
    origin = ModelFolder.open(source, request.task_type) if source else None

    cache = _cache_folder(recipe, default_cache)
    setup = request.task_type.setup(recipe, cache, origin.task if origin else None)
    task, recipe, train = setup
    outline = build_meta_model(task)
    freeze(outline, recipe.model.freeze or ())  # A frozen parameter needs less memory.
    hardware = choose_precision(recipe.train, hardware, outline)
    share = check_layout(recipe.parallel, request.processes, task, outline, hardware)

    recipe = default_batch_and_epochs(recipe, train)
    sampler = build_sampler(train, recipe, recipe.seed)
    recipe = default_lr_and_intervals(recipe, sampler, outline, hardware, share)
    stages = build_stages(recipe, setup, sampler, cache)
    if recipe.valid.patience and not stages.stage_runs[0].valid:
        raise InputError(f"valid.patience needs data.valid: {NO_SLICE}")
    identity = RunFingerprint(
        recipe=recipe.flat(),
        given=resume.users_own(request.given, recipe, checkpoint),
        data=stages.digests(),
        total_steps=stages.total_steps,
        device_type=hardware.device.type,
        processes=request.processes,
    )
    assert recipe.train.micro_tokens is not None
    state = TrainState(micro_tokens=recipe.train.micro_tokens)
    if checkpoint is not None:
        resume.check_run(recipe, identity, checkpoint, sampler.epoch)
        state = resume.state_for(identity, checkpoint)

    model = build_model(task, rng.key(recipe.seed, "model"))
    freeze(model, recipe.model.freeze or ())
    if origin is None:
        task.initialise(model, recipe)
    elif checkpoint is None:
        task.inherit(model, origin.weights())
    else:
        origin.load_weights(model)
    if recipe.train.recompute:
        task.recompute(model)
    return PreparedRun(
        recipe=recipe,
        identity=identity,
        hardware=hardware,
        task=task,
        model=model,
        parameters=sum(p.numel() for p in model.parameters()),
        frozen=sum(p.numel() for p in model.parameters() if not p.requires_grad),
        stages=stages,
        state=state,
        checkpoint=checkpoint,
    )


def start(prepared: PreparedRun, group: ProcessGroup) -> TrainContext:
    """Share the model among the processes. Collective."""
    section, state = prepared.recipe.parallel, prepared.state
    if state.split and len(state.split) == section.stage_count(group.world_size):
        # Measuring again might give another split, and so other rounding.
        section = section.model_copy(update={"split": section.split or state.split})

    if state.micro_tokens < (prepared.recipe.train.micro_tokens or 0):
        # GPipe holds all the micro-batches at once, so halving them would not help it.
        section = section.model_copy(update={"schedule": "1f1b"})
    if prepared.checkpoint is None:
        for tensor in prepared.model.state_dict().values():
            group.broadcast(tensor, 0)  # Another kind of processor may have drawn other weights.

    streams, samples = prepared.stages.streams, prepared.samples
    args = StrategyArgs(
        prepared.task, prepared.model, prepared.hardware, group, section, samples, streams
    )
    strategy = strategy_type(section, group.world_size)(args)
    strategy.prepare(prepared.recipe.optim)
    if prepared.checkpoint is not None:
        prepared.checkpoint.restore(strategy)
    state.split = strategy.split
    return TrainContext(**vars(prepared), strategy=strategy)


def _cache_folder(recipe: Recipe, default: Path) -> Path:
    cache = Path(recipe.data.cache).expanduser() if recipe.data.cache else default
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"data.cache={cache} cannot be written: {error.strerror}") from error
    return cache
