"""From flat settings to a checked recipe, with one clear message for what is wrong."""

import difflib
import re
from collections.abc import Iterable
from typing import TypeVar

from pydantic import ValidationError

from seqmill.recipe.data import Member
from seqmill.recipe.schema import Stage
from seqmill.recipe.section import Section, nest
from seqmill.recipe.sources import Settings
from seqmill.utils.errors import InputError

S = TypeVar("S", bound=Section)
# Other trainers' words, whose nearest spelling here would mean something else.
_SYNONYMS = dict.fromkeys(("dev", "val", "validation", "eval", "test"), "valid")
_SYNONYMS |= {"learning_rate": "lr", "src": "source", "tgt": "target", "optimizer": "optim"}
_NUMBERED = re.compile(
    r"(?:(?P<stages>stages)|(?P<split>data\.(?:train|valid))(?:\.corpora)?(?=\.\d))"
    r"\.([^.]+)(?:\.(\w+|columns\.\w+))?"
)


def known_settings(schema: type[Section], settings: Settings) -> Settings:
    """The settings under their full keys, less those that are None and so mean the default."""
    keys = [key for key, _ in schema.walk()]
    known = {}
    for key, value in _with_lists(settings).items():
        inner = [other for other in keys if other.startswith(f"{key}.")]
        if key not in keys and not inner:
            raise InputError(f"unknown key {key}{suggestion(key, keys)}")
        if value is None:
            continue
        if inner and f"{key}.path" not in inner:
            raise InputError(f"{key} is a group of keys; set one of them, such as {inner[0]}")
        known[f"{key}.path" if inner else key] = value
    return known


def _with_lists(settings: Settings) -> Settings:
    """`stages.1.a`, `stages.2.a` and so on as one list, and the same for corpora."""
    rest, lists = {}, dict[str, dict[int, Settings]]()
    for key, value in settings.items():
        if key in ("data.train", "data.valid") and isinstance(value, list):
            rest[f"{key}.corpora"] = [x if isinstance(x, dict) else {"path": x} for x in value]
        elif found := _NUMBERED.fullmatch(key):
            group, number, name = found["stages"] or found["split"], found[3], found[4] or "path"
            fields = (Stage if group == "stages" else Member).model_fields
            if not number.isdecimal() or name.partition(".")[0] not in fields:
                names = ", ".join(fields)
                raise InputError(f"unknown key {key}; write {group}.NUMBER. and one of {names}")
            if value is not None or name != "columns":
                lists.setdefault(group, {}).setdefault(int(number), {})[name] = value
        else:
            rest[key] = value
    for group, items in lists.items():
        if sorted(items) != list(range(1, len(items) + 1)):
            what = "stages" if group == "stages" else f"the corpora of {group}"
            raise InputError(f"{what} are numbered 1, 2, 3 and so on, not {sorted(items)}")
        for number, item in items.items():
            if "columns" in item:
                raise InputError(f"{group}.{number}.columns is a group of keys, as data.columns is")
        key = group if group == "stages" else f"{group}.corpora"
        rest[key] = [nest(items[number]) for number in sorted(items)]
    return rest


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
    if item := re.match(r"(stages|data\.\w+(?=\.corpora))(?:\.corpora)?\.(\d+)\.(\w+)", place):
        return f"{item[1]}.{int(item[2]) + 1}.{item[3]}={problem['input']}: {reason}"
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
