"""Everything that a run is made of, assembled from a recipe and checked before update 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from seqmill.core.building import build_model, build_outline
from seqmill.core.model_folder import ModelFolder
from seqmill.core.task import Batch, Task
from seqmill.data.sampling.batch_sampler import split
from seqmill.data.sequences import Ids
from seqmill.inference.evaluation import NO_SLICE
from seqmill.parallel.choose import check_layout, strategy_type
from seqmill.parallel.group import Group
from seqmill.parallel.strategy import Kit, Strategy
from seqmill.recipe.parse import parse
from seqmill.recipe.schema import Recipe
from seqmill.training.checkpoints import Checkpoint, Identity
from seqmill.training.prefetch import Feed
from seqmill.training.setup import resume
from seqmill.training.setup.defaults import choose_budget, choose_pace, choose_precision
from seqmill.training.setup.freezing import freeze
from seqmill.training.setup.request import Request
from seqmill.training.stages import Course, chart, plan_for, spanning_stages
from seqmill.training.state import State
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware


@dataclass(frozen=True)
class Blueprint:
    """What a process can settle alone."""

    recipe: Recipe  # Resolved.
    identity: Identity
    hardware: Hardware
    task: Task
    model: nn.Module
    parameters: int
    frozen: int
    course: Course
    state: State
    checkpoint: Checkpoint | None

    def sample_ids(self) -> list[Ids]:
        """For measuring: a typical micro-batch, and then ever smaller ones."""
        costs, shares = self.course.examples.costs, self.identity.processes
        pieces = split(self.course.batch(0), costs, self.state.micro_tokens, shares)
        ids = pieces[len(pieces) // 2]
        return [ids[: len(ids) >> n] for n in range(len(ids).bit_length())]

    def samples(self) -> Iterator[Batch]:
        return (self.course.examples.batch(ids, 0) for ids in self.sample_ids())


@dataclass(frozen=True)
class Job(Blueprint):
    """The same, once a strategy has taken the model over."""

    strategy: Strategy

    def feed(self) -> Feed:
        return Feed(self.course, self.recipe.seed, self.strategy)


def prepare(request: Request, default_cache: Path, checkpoint: Checkpoint | None) -> Blueprint:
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
    outline = build_outline(task)
    hardware = choose_precision(recipe.train, hardware, outline)
    share = check_layout(recipe.parallel, request.processes, task, outline, hardware)

    recipe = choose_budget(recipe, train)
    plan = plan_for(train, recipe, recipe.seed)
    recipe = choose_pace(recipe, plan, outline, hardware, share)
    course = chart(recipe, setup, plan, cache)
    if recipe.valid.patience and not course.legs[0].valid:
        raise InputError(f"valid.patience needs data.valid: {NO_SLICE}")
    identity = Identity(
        recipe=recipe.flat(),
        given=resume.users_own(request.given, recipe, checkpoint),
        data=course.digests(),
        total_steps=course.total_steps,
        device_type=hardware.device.type,
        processes=request.processes,
    )
    assert recipe.train.micro_tokens is not None
    state = State(micro_tokens=recipe.train.micro_tokens)
    if checkpoint is not None:
        resume.check_run(recipe, identity, checkpoint, plan.epoch)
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
    return Blueprint(
        recipe=recipe,
        identity=identity,
        hardware=hardware,
        task=task,
        model=model,
        parameters=sum(p.numel() for p in model.parameters()),
        frozen=sum(p.numel() for p in model.parameters() if not p.requires_grad),
        course=course,
        state=state,
        checkpoint=checkpoint,
    )


def start(blueprint: Blueprint, group: Group) -> Job:
    """Share the model among the processes. Collective."""
    section, state = blueprint.recipe.parallel, blueprint.state
    if state.split and len(state.split) == section.stage_count(group.size):
        # Measuring again might give another split, and so other rounding.
        section = section.model_copy(update={"split": section.split or state.split})

    if state.micro_tokens < (blueprint.recipe.train.micro_tokens or 0):
        # GPipe holds all the micro-batches at once, so halving them would not help it.
        section = section.model_copy(update={"schedule": "1f1b"})
    if blueprint.checkpoint is None:
        for tensor in blueprint.model.state_dict().values():
            group.broadcast(tensor, 0)  # Another kind of processor may have drawn other weights.

    lanes, samples = blueprint.course.lanes, blueprint.samples
    kit = Kit(blueprint.task, blueprint.model, blueprint.hardware, group, section, samples, lanes)
    strategy = strategy_type(section, group.size)(kit)
    strategy.prepare(blueprint.recipe.optim)
    if blueprint.checkpoint is not None:
        blueprint.checkpoint.restore(strategy)
    state.split = strategy.split
    return Job(**vars(blueprint), strategy=strategy)


def _cache_folder(recipe: Recipe, default: Path) -> Path:
    cache = Path(recipe.data.cache).expanduser() if recipe.data.cache else default
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"data.cache={cache} cannot be written: {error.strerror}") from error
    return cache
