"""Whether a command continues the run in its `out` folder, or asks for a different one."""

from seqmill.optim.schedules import Schedule
from seqmill.recipe.parse import parse
from seqmill.recipe.schema import Recipe
from seqmill.recipe.sources import Settings
from seqmill.training.checkpoints import Checkpoint, RunFingerprint
from seqmill.training.state import TrainState
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log

_LENGTH = {"train.steps", "train.epochs"}
_ADVICE = "Choose a new out; to start it from these weights, add model.init={out}"


def inherit(given: Settings, schema: type[Recipe], past: RunFingerprint) -> Settings:
    """Add the values that the run chose for itself, so that new defaults cannot disturb it."""
    fresh = schema.free_keys() | set(past.given) | (_LENGTH if _LENGTH & given.keys() else set())
    known = {key for key, _ in schema.walk()} - set(schema.code_keys)
    kept = {key: value for key, value in past.recipe.items() if key in known - fresh}
    return kept | given


def users_own(given: Settings, recipe: Recipe, checkpoint: Checkpoint | None) -> list[str]:
    """The keys that the user set. Repeating a run's own choice does not make it the user's."""
    if checkpoint is None:
        return sorted(given)
    past, values = checkpoint.identity, recipe.flat()
    return sorted(k for k in given if k in past.given or values[k] != past.recipe.get(k))


def check_settings(recipe: Recipe, past: RunFingerprint, *, resolved: bool) -> None:
    """Refuse any change that could affect the result. Unresolved keys are compared later."""
    ignored = recipe.free_keys() | _LENGTH
    before = type(recipe)().flat() | past.recipe
    changes = [
        f"{key} was {_shown(before[key])} and is now {_shown(value)}"
        for key, value in recipe.flat().items()
        if key not in ignored and value != before[key] and (resolved or value is not None)
    ]
    if changes:
        raise InputError(
            f"out={recipe.out} holds a run with other settings: {'; '.join(changes)}. "
            + _ADVICE.format(out=recipe.out)
        )


def check_run(recipe: Recipe, identity: RunFingerprint, checkpoint: Checkpoint, epoch: int) -> None:
    """Refuse other settings, other data, or a length that would have changed a past rate."""
    past, done = checkpoint.identity, checkpoint.state.step
    check_settings(recipe, past, resolved=True)
    advice = _ADVICE.format(out=recipe.out)
    for key, digest in identity.data.items():
        if digest != past.data.get(key):
            raise InputError(f"{key} has changed since the run in {recipe.out} began. {advice}")
    before = Schedule.of(parse(type(recipe), past.recipe).optim, past.total_steps, epoch)
    now = Schedule.of(recipe.optim, identity.total_steps, epoch)
    if not (now == before if recipe.stages else now.continues(before, done)):
        raise InputError(
            f"the run in {recipe.out} has made {done:,} of its {past.total_steps:,} updates; "
            f"train.steps and train.epochs now ask for {identity.total_steps:,}, which would "
            f"change updates already made. {advice}"
        )


def _shown(value: object) -> str:
    return (
        "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def state_for(identity: RunFingerprint, checkpoint: Checkpoint) -> TrainState:
    """The saved state. Its micro-batch size holds unless the setting or the device has changed."""
    past, wanted = checkpoint.identity, identity.recipe["train.micro_tokens"]
    same = (past.recipe["train.micro_tokens"], past.device_type) == (wanted, identity.device_type)
    if _local_layout(past) != _local_layout(identity):
        log.warning("local_sgd learns differently on each layout, and this run's has changed")
    return checkpoint.state.model_copy(update={} if same else {"micro_tokens": wanted}, deep=True)


def _local_layout(identity: RunFingerprint) -> tuple[int, int] | None:
    if identity.processes == 1 or identity.recipe["parallel.strategy"] != "local_sgd":
        return None
    return identity.processes, identity.recipe["parallel.average_every"]
