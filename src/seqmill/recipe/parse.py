"""From flat settings to a checked recipe, with one clear message for what is wrong."""

import difflib
import re
from collections.abc import Iterable
from typing import TypeVar

from pydantic import ValidationError

from seqmill.recipe.data import ListedCorpus
from seqmill.recipe.schema import Stage
from seqmill.recipe.section import Section, nest
from seqmill.recipe.sources import Settings
from seqmill.utils.errors import InputError

S = TypeVar("S", bound=Section)

# These are other trainers' words, whose nearest spelling here would mean something else.
_SYNONYMS = {
    "dev": "valid",
    "val": "valid",
    "validation": "valid",
    "eval": "valid",
    "test": "valid",
    "learning_rate": "lr",
    "src": "source",
    "tgt": "target",
    "optimizer": "optim",
}
# A key of one item in a list, such as `stages.2.lr`, `data.train.1` or `data.valid.2.columns.text`.
_NUMBERED_KEY = re.compile(
    r"(?:(?P<stages>stages)|(?P<split>data\.(?:train|valid))(?:\.corpora)?(?=\.\d))"
    r"\.(?P<number>[^.]+)(?:\.(?P<name>\w+|columns\.\w+))?"
)
# The same kind of key as pydantic reports it, with the items counted from 0.
_ITEM_LOCATION = re.compile(
    r"(?P<group>stages|data\.\w+(?=\.corpora))(?:\.corpora)?\.(?P<index>\d+)\.(?P<name>\w+)"
)


def parse(schema: type[S], settings: Settings) -> S:
    """Return the settings as a validated `schema`, or raise an error that names the key."""
    settings = known_settings(schema, settings)
    try:
        return schema.model_validate(nest(settings))
    except ValidationError as error:
        raise InputError(explain(error, settings)) from None


def known_settings(schema: type[Section], settings: Settings) -> Settings:
    """Return the settings under their full keys, and raise on a key that the schema lacks.

    Settings that are None mean the default, and are left out.
    """
    schema_keys = [key for key, _ in schema.walk()]
    known = {}
    for key, value in gather_lists(settings).items():
        keys_inside = [other for other in schema_keys if other.startswith(f"{key}.")]
        if key not in schema_keys and not keys_inside:
            raise InputError(f"unknown key {key}{suggestion(key, schema_keys)}")
        if value is None:
            continue
        if keys_inside and f"{key}.path" not in keys_inside:
            raise InputError(f"{key} is a group of keys; set one of them, such as {keys_inside[0]}")
        known[f"{key}.path" if keys_inside else key] = value
    return known


def gather_lists(settings: Settings) -> Settings:
    """Return the settings with `stages.1.a`, `stages.2.a` and so on as one list, as for corpora."""
    gathered: Settings = {}
    items_by_group: dict[str, dict[int, Settings]] = {}
    for key, value in settings.items():
        if key in ("data.train", "data.valid") and isinstance(value, list):
            corpora = [item if isinstance(item, dict) else {"path": item} for item in value]
            gathered[f"{key}.corpora"] = corpora
        elif match := _NUMBERED_KEY.fullmatch(key):
            group, number, name = _split_numbered_key(match)
            if value is not None or name != "columns":
                items_by_group.setdefault(group, {}).setdefault(number, {})[name] = value
        else:
            gathered[key] = value
    for group, items in items_by_group.items():
        list_key = group if group == "stages" else f"{group}.corpora"
        gathered[list_key] = _list_in_order(group, items)
    return gathered


def _split_numbered_key(match: re.Match[str]) -> tuple[str, int, str]:
    """Return the list, the item's number and the item's key, as `("stages", 2, "lr")`."""
    group = match["stages"] or match["split"]
    name = match["name"] or "path"
    fields = (Stage if group == "stages" else ListedCorpus).model_fields
    if not match["number"].isdecimal() or name.partition(".")[0] not in fields:
        raise InputError(
            f"unknown key {match[0]}; write {group}.NUMBER. and one of {', '.join(fields)}"
        )
    return group, int(match["number"]), name


def _list_in_order(group: str, items: dict[int, Settings]) -> list[Settings]:
    """Return the stages or corpora of `group` as a list, and raise if their numbers have a gap."""
    numbers = sorted(items)
    if numbers != list(range(1, len(items) + 1)):
        subject = "stages" if group == "stages" else f"the corpora of {group}"
        raise InputError(f"{subject} are numbered 1, 2, 3 and so on, not {numbers}")
    for number, item in items.items():
        if "columns" in item:
            raise InputError(f"{group}.{number}.columns is a group of keys, as data.columns is")
    return [nest(items[number]) for number in numbers]


def explain(error: ValidationError, settings: Settings | None = None) -> str:
    """Return the first problem that pydantic found, as a sentence that names the key."""
    problem = error.errors()[0]
    location = ".".join(str(part) for part in problem["loc"])
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if item := _ITEM_LOCATION.match(location):
        key = f"{item['group']}.{int(item['index']) + 1}.{item['name']}"
        return f"{key}={problem['input']}: {reason}"
    for key, value in (settings or {}).items():
        if location == key or location.startswith(f"{key}."):
            return f"{key}={value}: {reason}"
    return reason if problem["type"] == "value_error" else f"{location}: {reason}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return `; did you mean X?` for the choice nearest to `word`, or "" if none is near."""
    choices = list(choices)
    groups = sorted({choice.rpartition(".")[0] for choice in choices} - {""})
    word = ".".join(_SYNONYMS.get(part, part) for part in word.replace("-", "_").lower().split("."))
    last_part = word.rpartition(".")[2]
    # A slip of the finger is likeliest, then the right key in the wrong group.
    nearest = (
        difflib.get_close_matches(word, choices + groups, n=1, cutoff=0.85)
        or [choice for choice in choices if choice.rpartition(".")[2] == last_part]
        or difflib.get_close_matches(word, choices + groups, n=1, cutoff=0.4)
    )
    return f"; did you mean {nearest[0]}?" if nearest else ""
