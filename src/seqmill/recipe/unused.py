"""The keys that have no effect, because of the optimiser, the schedule or another key."""

from collections.abc import Collection, Sequence

from seqmill.recipe.parse import gather_lists
from seqmill.recipe.schema import OptimSection, Recipe
from seqmill.recipe.sources import Settings
from seqmill.utils.errors import InputError

# Muon leaves embeddings, outputs, norms and biases to AdamW.
_ADAM_FAMILY = ("muon", "adamw", "bertadam", "lamb")
_OPTIMISERS_THAT_USE = {
    "optim.beta1": _ADAM_FAMILY,
    "optim.beta2": _ADAM_FAMILY,
    "optim.eps": _ADAM_FAMILY,
    "optim.bias_correction": ("lamb",),
    "optim.momentum": ("muon", "sgd", "nag"),
    "optim.accumulator": ("adagrad",),
    "optim.weight_decay": (*_ADAM_FAMILY, "sgd", "nag"),
}
_SCHEDULES_THAT_USE = {
    "optim.decay_share": ("wsd",),
    "optim.shrink": ("plateau", "anneal"),
    "optim.width": ("noam",),
}


def unused_keys(settings: Settings) -> dict[str, str]:
    """Return the keys that a run with these settings would ignore, each with the reason.

    While the settings name no optimiser, every optimiser's keys count as used.
    """
    reasons = {}
    if optimiser := settings.get("optim.name"):
        for key, optimisers in _OPTIMISERS_THAT_USE.items():
            if optimiser not in optimisers:
                reasons[key] = f"with optim.name={optimiser} (it is for {_either(optimisers)})"
    in_use = _schedules_in_use(settings)
    for key, schedules in _SCHEDULES_THAT_USE.items():
        if not set(schedules) & set(in_use):
            reasons[key] = f"with the {_either(in_use)} schedule (it is for {_either(schedules)})"
    if every := settings.get("valid.every"):
        reasons["valid.every_epochs"] = f"beside valid.every={every}"
    return reasons


def refuse_unused_keys(recipe: Recipe, keys: Collection[str]) -> None:
    """Raise if one of `keys` has no effect in this recipe, and yet is not at its default."""
    values = recipe.flat()
    plain = type(recipe)()
    # The defaults of `beta2` and `eps` depend on the optimiser.
    plain_optim = plain.optim.model_copy(update={"name": recipe.optim.name}).completed()
    defaults = plain.model_copy(update={"optim": plain_optim}).flat()
    for key, reason in unused_keys(values).items():
        if key in keys and values[key] != defaults[key]:
            raise InputError(
                f"{key}={str(values[key]).lower()} has no effect {reason}; "
                f"leave it out, or add {key}=null"
            )


def _schedules_in_use(settings: Settings) -> list[str]:
    """Return the schedule of each stage, or else that of the run, without repeats."""
    run_schedule = settings.get("optim.schedule") or OptimSection().schedule
    stages = gather_lists(settings).get("stages")
    if not (stages and isinstance(stages, list) and all(isinstance(item, dict) for item in stages)):
        return [str(run_schedule)]  # Parsing reports any stages that are malformed.
    return list(dict.fromkeys(str(stage.get("schedule") or run_schedule) for stage in stages))


def _either(names: Sequence[str]) -> str:
    """Return text such as `a, b or c`."""
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else names[0]
