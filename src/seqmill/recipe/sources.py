"""Settings as users give them: YAML, `KEY=VALUE` words, and Python mappings.

Each becomes a flat dictionary by dotted key. Scalars stay text until the schema, which knows
their types, reads them; so `out: 007` and a column called `no` mean what they say.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from seqmill.utils.errors import InputError
from seqmill.utils.limits import NESTING, RECIPE_VALUES

Settings = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any] | None


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        first: [entry for entry in entries if entry[0].endswith((":null", ":merge"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_size(text: bytes) -> None:
    """From the parser's events, before anything is built or any alias is followed."""
    sizes: dict[str | None, int] = {}
    total, opened = 0, list[tuple[str | None, int]]()
    for event in yaml.parse(text, _Loader):
        total += 1
        if isinstance(event, yaml.AliasEvent):
            inside = any(anchor == event.anchor for anchor, _ in opened)
            total += RECIPE_VALUES if inside else sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if total > RECIPE_VALUES or len(opened) > NESTING:
            problem = f"it is over the limit of {RECIPE_VALUES:,} values or {NESTING} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def from_file(path: Path) -> Settings:
    try:
        _check_size(text := path.read_bytes())
        content = yaml.load(text, _Loader)
    except OSError as error:
        raise InputError(f"cannot read the recipe {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not UTF-8 text; save the recipe as UTF-8") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} should hold `key: value` lines, such as `task: seq2seq`")
    return from_mapping(content or {})


def from_words(words: Iterable[str]) -> Settings:
    settings: Settings = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key:
            raise InputError(f"expected KEY=VALUE, not {word!r}")
        if not value:
            raise InputError(f"{key} has no value; write {key}=null for its default")
        settings[key] = None if value == "null" else value
    return settings


def is_setting(word: str) -> bool:
    """Whether a command-line word is `KEY=VALUE`, and not the name of a recipe file."""
    return re.match(r"[\w.-]*=", word) is not None and not Path(word).is_file()


def from_mapping(mapping: Mapping[Any, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for name, value in mapping.items():
        key = f"{prefix}{name}"
        if isinstance(value, list):
            value = [os.fspath(x) if isinstance(x, os.PathLike) else x for x in value]
        if isinstance(value, list) and any(isinstance(x, Mapping) for x in value):
            value = dict(enumerate(value, 1))  # So that `a.2.b=...` can override one of them.
        if isinstance(value, Mapping):
            found = from_mapping(value, f"{key}.")
        else:
            found = {key: os.fspath(value) if isinstance(value, os.PathLike) else value}
        for twice in found.keys() & settings.keys():
            raise InputError(f"the key {twice} is given twice")
        settings |= found
    return settings


def merged(base: Settings, overrides: Settings) -> Settings:
    """`overrides` laid over `base`.

    `a.b` replaces `a.b.c`, and `a.b.c` replaces `a.b`. `a.b.path` is the long form of `a.b`.
    """
    news = [key if x is None else _short(key) for key, x in overrides.items()]

    def replaced(key: str) -> bool:
        old = _short(key)
        return any(key.startswith(f"{new}.") or new.startswith(f"{old}.") for new in news)

    return {key: value for key, value in base.items() if not replaced(key)} | overrides


def _short(key: str) -> str:
    """In a list, a corpus has other keys beside its path."""
    return re.sub(r"(?<!\d)\.path$", "", key)


def to_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=2**30)
