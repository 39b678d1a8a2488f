"""The one place where a recipe's open keys get their values.

A key takes its value from the first of these sources that has one:

1. the user;
2. the checkpoint, if the run is being resumed;
3. the recipe's stages, which imply `train.steps` and `data.max_length`;
4. the task;
5. the engine.
"""

from dataclasses import dataclass
from pathlib import Path

from seqmill.core.building import build_meta_model
from seqmill.core.model_folder import ModelFolder
from seqmill.core.task import Setup
from seqmill.data.sampling.batch_sampler import BatchSampler
from seqmill.data.seen.history import History
from seqmill.data.tokenizers.vocabulary import check_added_tokens
from seqmill.parallel.choose import check_layout
from seqmill.recipe.parse import parse
from seqmill.recipe.resolver import DefaultSource, Resolver
from seqmill.recipe.schema import Recipe
from seqmill.recipe.unused import refuse_keys, refuse_unused_keys
from seqmill.recipe.unused_data import unused_data_keys
from seqmill.training.checkpoints import Checkpoint
from seqmill.training.setup import defaults, resume
from seqmill.training.setup.adapters import adapt_meta_model, base_dtype, with_base_at
from seqmill.training.setup.ancestry import inherited_record
from seqmill.training.setup.freezing import freeze
from seqmill.training.setup.lengthening import with_past_warmup
from seqmill.training.setup.request import Request
from seqmill.training.setup.teachers.translating import Teachers, add_translations
from seqmill.training.stages import build_sampler, defaults_from_stages
from seqmill.utils.errors import InputError
from seqmill.utils.files import user_path
from seqmill.utils.hardware import Hardware
from seqmill.utils.memory import check_weights_fit


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe with every default filled in, and what had to be built in order to choose them."""

    recipe: Recipe
    chosen_by: dict[str, DefaultSource]  # The source of each value that was filled in.
    micro_tokens: int  # The recipe's `train.micro_tokens`.
    hardware: Hardware  # The device, with its precision settled.
    origin: ModelFolder | None  # The checkpoint or `model.init` that has the first weights.
    cache: Path  # The folder for tokenised data.
    history: History  # What the model has seen, to which each stage's data is added.
    teachers: Teachers  # The models that wrote one side of a corpus.
    setup: Setup  # The task and its training examples.
    sampler: BatchSampler


def resolve_recipe(
    request: Request, default_cache: Path, checkpoint: Checkpoint | None
) -> ResolvedRecipe:
    """Fill in the user's recipe from each source of defaults in turn.

    Defaults depend on the training data, so this is also where the task reads and tokenises it.
    """
    resolver = Resolver(request.recipe)
    # A resumed run keeps the keys that it began with, whether or not they have an effect.
    keys_to_check = set(request.given) if checkpoint is None else set()
    refuse_unused_keys(resolver.recipe, keys_to_check - {"valid.every_epochs"})
    refuse_keys(resolver.recipe, keys_to_check, unused_data_keys(resolver.recipe))

    if checkpoint is not None:
        schema = type(request.recipe)
        settings = resume.inherit(request.given, schema, checkpoint.identity)
        resolver.adopt("checkpoint", parse(schema, settings))
        resume.check_settings(resolver.recipe, checkpoint.identity, resolved=False)
    resolver.fill("stages", defaults_from_stages(resolver.recipe))
    resolver.fill("engine", defaults.default_lora(resolver.recipe))

    origin = open_origin(request, resolver.recipe, checkpoint)
    cache = make_cache_folder(resolver.recipe, default_cache)
    history = _history_so_far(origin, checkpoint, cache)
    teachers = add_translations(history, request, cache, checkpoint)
    with history.made_current():
        setup = request.task_type.setup(resolver.recipe, cache, origin.task if origin else None)
    if checkpoint is None:
        check_added_tokens(resolver.recipe.tokenizer, setup.task.tokenizer)
    resolver.adopt("task", defaults.with_task_lr_for_lora(resolver.recipe, setup.recipe))
    refuse_keys(resolver.recipe, keys_to_check, setup.unused)

    hardware, sampler, micro_tokens = _fill_engine_defaults(resolver, request, setup, origin)

    if checkpoint is not None:
        steps = defaults.total_steps(resolver.recipe.train, sampler)
        with_warmup = with_past_warmup(resolver.recipe, steps, checkpoint.identity)
        resolver.adopt("checkpoint", with_warmup)

    # The optimiser and the length of an epoch are known only at this point.
    recipe = resolver.recipe
    if recipe.valid.every == (recipe.valid.every_epochs or 0) * sampler.batches_per_epoch:
        keys_to_check.discard("valid.every_epochs")  # The two keys say the same.
    refuse_unused_keys(recipe, keys_to_check)
    return ResolvedRecipe(
        recipe,
        resolver.chosen_by,
        micro_tokens,
        hardware,
        origin,
        cache,
        history,
        teachers,
        setup,
        sampler,
    )


def open_origin(
    request: Request, recipe: Recipe, checkpoint: Checkpoint | None
) -> ModelFolder | None:
    """Open the checkpoint, or else `model.init`, if the run has either to take its weights from."""
    location = checkpoint.path if checkpoint else recipe.model.init
    if location is None:
        return None
    origin = ModelFolder.open(location, request.task_type, recipe.model.lora.least_weight_bytes)
    if checkpoint is not None and recipe.model.lora.rank:
        return with_base_at(origin, str(recipe.model.init), checkpoint)
    return origin


def _history_so_far(
    origin: ModelFolder | None, checkpoint: Checkpoint | None, cache: Path
) -> History:
    """Return what the weights that a run starts from have seen."""
    if checkpoint is not None:
        return History.of_resumed_run(checkpoint.path, cache)
    if origin is not None:
        return History.of_fine_tuning(inherited_record(origin, cache), cache)
    return History(cache=cache)


def _fill_engine_defaults(
    resolver: Resolver, request: Request, setup: Setup, origin: ModelFolder | None
) -> tuple[Hardware, BatchSampler, int]:
    """Fill in the keys still open, and return the hardware, batch sampler and micro-batch size."""
    meta_model = build_meta_model(setup.task)
    hardware = defaults.choose_precision(resolver.recipe.train, request.hardware, meta_model)
    section = resolver.recipe.model
    parameters = sum(weight.numel() for weight in meta_model.parameters())
    weight_bytes = base_dtype(section.lora, hardware).itemsize if section.lora.rank else 4
    check_weights_fit(parameters, "model.*", weight_bytes)
    if origin is not None and section.lora.rank:
        adapt_meta_model(meta_model, setup.task, section.lora, origin, hardware)
    freeze(meta_model, section.freeze or ())  # A frozen parameter needs less memory.
    phases = setup.task.phases(resolver.recipe)
    model_share = check_layout(
        resolver.recipe.parallel, request.processes, phases, meta_model, hardware
    )
    resolver.fill("engine", defaults.default_batch_and_epochs(resolver.recipe, setup))

    recipe = resolver.recipe
    sampler = build_sampler(setup.train, recipe, recipe.seed)
    steps = defaults.total_steps(recipe.train, sampler)
    micro_tokens = recipe.train.micro_tokens
    if micro_tokens is None:
        micro_tokens = defaults.default_micro_tokens(meta_model, phases, hardware, model_share)
    resolver.fill("engine", defaults.default_optimiser(recipe, steps, meta_model))
    resolver.fill("engine", defaults.default_weight_decay(resolver.recipe, setup))
    resolver.fill("engine", defaults.default_intervals(recipe, steps, sampler.batches_per_epoch))
    resolver.fill("engine", defaults.default_start(recipe, steps, setup.train, meta_model))
    resolver.fill("engine", {"train.micro_tokens": micro_tokens})
    return hardware, sampler, micro_tokens


def make_cache_folder(recipe: Recipe, default: Path) -> Path:
    """Return `data.cache` or else `default`, after making the folder if it is missing."""
    cache = user_path(recipe.data.cache) if recipe.data.cache else default
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"data.cache={cache} cannot be written: {error.strerror}") from error
    return cache
