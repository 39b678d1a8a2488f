"""Everything that a run is made of, assembled from a recipe and checked before update 1."""

from dataclasses import dataclass
from pathlib import Path

import torch

from seqmill import keys
from seqmill.data.plan import Plan
from seqmill.errors import InputError
from seqmill.hardware import Hardware
from seqmill.optim.schedules import Schedule
from seqmill.parallel.data import Replica
from seqmill.parallel.strategy import Strategy
from seqmill.recipe.parse import known_settings, parse
from seqmill.recipe.schema import Recipe
from seqmill.recipe.sources import Settings
from seqmill.tasks.base import Examples, Task
from seqmill.tasks.folder import ModelFolder, build_model
from seqmill.tasks.registry import task_named_by_user
from seqmill.training import resuming
from seqmill.training.checkpoints import Checkpoint, Identity
from seqmill.training.defaults import choose_budget, choose_pace, total_steps
from seqmill.training.state import State


@dataclass(frozen=True)
class Request:
    """What the user asked for, checked as far as it can be without reading a file."""

    task_type: type[Task]
    given: Settings
    recipe: Recipe
    out: Path
    hardware: Hardware


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # Resolved.
    identity: Identity
    hardware: Hardware
    task: Task
    train: Examples
    valid: Examples | None
    plan: Plan
    schedule: Schedule
    strategy: Strategy
    state: State


def read_request(settings: Settings) -> Request:
    if "task" not in settings:  # Perhaps it is misspelt.
        known_settings(Recipe, {key: None for key in settings if "." not in key})
    task_type = task_named_by_user(settings.get("task"))
    given = known_settings(task_type.recipe_type, settings)
    recipe = parse(task_type.recipe_type, given)
    if not recipe.data.train.given:
        raise InputError(
            "data.train is missing; name a file, or set data.train.source and data.train.target"
        )
    if recipe.out is None:
        raise InputError("out is missing; name a folder for the run, as in out=runs/first")
    if recipe.valid.metric not in task_type.metrics:
        choices = ", ".join(task_type.metrics)
        raise InputError(f"valid.metric={recipe.valid.metric}: should be one of {choices}")
    if recipe.valid.patience and not recipe.data.valid.given:
        raise InputError("valid.patience needs data.valid")
    hardware = Hardware.choose(recipe.train.device, recipe.train.precision)
    return Request(task_type, given, recipe, Path(recipe.out).expanduser(), hardware)


def assemble(request: Request, default_cache: Path, checkpoint: Checkpoint | None) -> Job:
    """Prepare the data and the model, afresh or as the checkpoint left them."""
    recipe, hardware = request.recipe, request.hardware
    if checkpoint is not None:
        schema = type(recipe)
        recipe = parse(schema, resuming.inherit(request.given, schema, checkpoint.identity))
        resuming.check_settings(recipe, checkpoint.identity, resolved=False)
    start = checkpoint.path if checkpoint else recipe.model.init
    origin = ModelFolder.open(start, request.task_type) if start else None

    cache = _cache_folder(recipe, default_cache)
    setup = request.task_type.setup(recipe, cache, origin.task if origin else None)
    task, recipe, train, valid = setup
    _check_room(task, hardware)
    model = build_model(task, keys.key(recipe.seed, "model"))
    if origin is None:
        task.initialise(model, recipe)
    else:
        origin.load_weights(model)

    recipe = choose_budget(recipe, train)
    plan = Plan(train.sizes, train.costs, recipe.train, recipe.seed)
    recipe = choose_pace(recipe, plan, model, hardware)
    identity = Identity(
        recipe=recipe.flat(),
        given=sorted(request.given),
        data={"data.train": train.digest, "data.valid": valid.digest if valid else None},
        total_steps=total_steps(recipe.train, plan),
        device_type=hardware.device.type,
    )
    strategy = Replica(task, model, recipe.optim, hardware)
    assert recipe.train.micro_tokens is not None
    state = State(micro_tokens=recipe.train.micro_tokens)
    if checkpoint is not None:
        resuming.check_run(recipe, identity, checkpoint)
        strategy.restore_optimiser(checkpoint.optimiser_state())
        state = resuming.state_for(identity, checkpoint)
    schedule = Schedule.of(recipe.optim, identity.total_steps)
    return Job(recipe, identity, hardware, task, train, valid, plan, schedule, strategy, state)


def _check_room(task: Task, hardware: Hardware) -> None:
    """Refuse a shape that cannot fit, before the operating system has to."""
    with torch.device("meta"):
        parameters = sum(p.numel() for p in task.build_model().parameters())
    needed = 12 * parameters  # A weight, its gradient and at least one moment, in fp32.
    if needed > hardware.total_bytes():
        raise InputError(
            f"a model of {parameters:,} parameters needs at least {needed / 1e9:,.0f} GB of memory "
            f"and {hardware.device} has {hardware.total_bytes() / 1e9:,.0f}; choose a smaller shape"
        )


def _cache_folder(recipe: Recipe, default: Path) -> Path:
    cache = Path(recipe.data.cache).expanduser() if recipe.data.cache else default
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"data.cache={cache} cannot be written: {error.strerror}") from error
    return cache
