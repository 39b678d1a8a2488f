"""From flat settings to a checked recipe, with one clear message for what is wrong."""

import difflib
from collections.abc import Iterable
from typing import TypeVar

from pydantic import ValidationError

from seqmill.errors import InputError
from seqmill.recipe.schema import Stage
from seqmill.recipe.section import Section, nest
from seqmill.recipe.sources import Settings

S = TypeVar("S", bound=Section)
# Other trainers' words, whose nearest spelling here would mean something else.
_SYNONYMS = dict.fromkeys(("dev", "val", "validation", "eval", "test"), "valid")
_SYNONYMS |= {"learning_rate": "lr", "src": "source", "tgt": "target", "optimizer": "optim"}


def known_settings(schema: type[Section], settings: Settings) -> Settings:
    """The settings under their full keys, less those that are None and so mean the default."""
    keys = [key for key, _ in schema.walk()]
    known = {}
    for key, value in _with_stages_listed(settings).items():
        inner = [other for other in keys if other.startswith(f"{key}.")]
        if key not in keys and not inner:
            raise InputError(f"unknown key {key}{suggestion(key, keys)}")
        if value is None:
            continue
        if inner and f"{key}.path" not in inner:
            raise InputError(f"{key} is a group of keys; set one of them, such as {inner[0]}")
        known[f"{key}.path" if inner else key] = value
    return known


def _with_stages_listed(settings: Settings) -> Settings:
    """`stages.1.a`, `stages.2.a` and so on as one list."""
    stages: dict[int, Settings] = {}
    for key in (key for key in settings if key.startswith("stages.")):
        number, _, name = key.removeprefix("stages.").partition(".")
        if not number.isdecimal() or name not in Stage.model_fields:
            names = ", ".join(Stage.model_fields)
            raise InputError(f"unknown key {key}; write stages.NUMBER. and one of {names}")
        stages.setdefault(int(number), {})[name] = settings[key]
    if sorted(stages) != list(range(1, len(stages) + 1)):
        raise InputError(f"stages are numbered 1, 2, 3 and so on, not {sorted(stages)}")
    rest = {key: value for key, value in settings.items() if not key.startswith("stages.")}
    return rest | ({"stages": [stages[n] for n in sorted(stages)]} if stages else {})


def parse(schema: type[S], settings: Settings) -> S:
    settings = known_settings(schema, settings)
    try:
        return schema.model_validate(nest(settings))
    except ValidationError as error:
        raise InputError(explain(error, settings)) from None


def explain(error: ValidationError, settings: Settings | None = None) -> str:
    """The first problem that pydantic found, as a sentence that names the key."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if place.startswith("stages.") and len(problem["loc"]) > 2:
        _, index, name, *_ = problem["loc"]
        return f"stages.{int(index) + 1}.{name}={problem['input']}: {reason}"
    for key, value in (settings or {}).items():
        if place == key or place.startswith(f"{key}."):
            return f"{key}={value}: {reason}"
    return reason if problem["type"] == "value_error" else f"{place}: {reason}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """`; did you mean X?` for the nearest choice, if any is near."""
    choices = list(choices)
    groups = sorted({choice.rpartition(".")[0] for choice in choices} - {""})
    word = ".".join(_SYNONYMS.get(part, part) for part in word.replace("-", "_").lower().split("."))
    last = word.rpartition(".")[2]
    near = (
        difflib.get_close_matches(word, choices + groups, 1, 0.85)
        or [choice for choice in choices if choice.rpartition(".")[2] == last]
        or difflib.get_close_matches(word, choices + groups, 1, 0.4)
    )
    return f"; did you mean {near[0]}?" if near else ""
