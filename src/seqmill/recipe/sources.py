"""Settings as users give them: YAML files, `KEY=VALUE` arguments, and Python mappings.

Each becomes a flat dictionary by dotted key. Scalars stay text until the schema, which knows
their types, reads them; so `out: 007` and a column called `no` mean what they say.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted
from seqmill.utils.limits import NESTING, RECIPE_VALUES

Settings = dict[str, Any]  # Values by dotted key.
RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | None  # A recipe file, or its content.


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that leaves every scalar but `null` as text, and refuses a repeated key."""

    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        first: [entry for entry in entries if entry[0].endswith((":null", ":merge"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, or raise at a key that it has twice."""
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
    """Raise if YAML would expand to too many values or levels, without building any of them."""
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # Each one's anchor, and `total` before it.
    total = 0
    for event in yaml.parse(text, _TextLoader):
        total += 1
        if isinstance(event, yaml.AliasEvent):
            is_recursive = any(anchor == event.anchor for anchor, _ in open_collections)
            total += RECIPE_VALUES if is_recursive else size_by_anchor.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, total_before = open_collections.pop()
            size_by_anchor[anchor] = total - total_before
        if total > RECIPE_VALUES or len(open_collections) > NESTING:
            problem = f"it is over the limit of {RECIPE_VALUES:,} values or {NESTING} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def from_file(path: Path) -> Settings:
    """Return the settings in a YAML recipe file."""
    try:
        text = path.read_bytes()
        _check_size(text)
        content = yaml.load(text, _TextLoader)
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


def from_arguments(arguments: Iterable[str]) -> Settings:
    """Return the settings in `KEY=VALUE` command-line arguments, where `null` means the default."""
    settings: Settings = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not key:
            raise InputError(f"expected KEY=VALUE, not {quoted(argument)}")
        if not value:
            raise InputError(f"{key} has no value; write {key}=null for its default")
        settings[key] = None if value == "null" else value
    return settings


def is_setting(argument: str) -> bool:
    """Return whether a command-line argument is `KEY=VALUE`, and not the name of a recipe file."""
    return re.match(r"[\w.-]*=", argument) is not None and not Path(argument).is_file()


def from_mapping(mapping: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Return the settings in a mapping, which may be nested, use dotted keys, or do both."""
    settings: Settings = {}
    for name, value in mapping.items():
        key = f"{prefix}{name}"
        if isinstance(value, list):
            value = [_path_as_text(item) for item in value]
            if any(isinstance(item, Mapping) for item in value):
                value = dict(enumerate(value, 1))  # So that `a.2.b=...` can override one of them.
        if isinstance(value, Mapping):
            flattened = from_mapping(value, f"{key}.")
        else:
            flattened = {key: _path_as_text(value)}
        if repeated := flattened.keys() & settings.keys():
            raise InputError(f"the key {min(repeated)} is given twice")
        settings |= flattened
    return settings


def _path_as_text(value: object) -> object:
    """Return a path object as a string, and any other value as it is."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def merged(base: Settings, overrides: Settings) -> Settings:
    """Return `base` with `overrides` laid over it.

    `a.b` replaces `a.b.c`, and `a.b.c` replaces `a.b`. `a.b.path` is the long form of `a.b`.
    """
    new_keys = [key if value is None else _short_key(key) for key, value in overrides.items()]

    def is_replaced(key: str) -> bool:
        """Return whether an override sets a parent or a child of this key."""
        short_key = _short_key(key)
        return any(key.startswith(f"{new}.") or new.startswith(f"{short_key}.") for new in new_keys)

    return {key: value for key, value in base.items() if not is_replaced(key)} | overrides


def _short_key(key: str) -> str:
    """Drop a key's final `.path`, except in a list, where a corpus has other keys beside it."""
    return re.sub(r"(?<!\d)\.path$", "", key)


def to_yaml(tree: dict[str, Any], comments: Mapping[str, str] | None = None) -> str:
    """Return nested settings as YAML, with a trailing comment for the dotted keys in `comments`."""
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=2**30)
    if comments and (root := yaml.compose(text, yaml.SafeLoader)):
        # Going from the end leaves the earlier offsets true.
        for key, offset in reversed(list(_comment_offsets(root))):
            if key in comments:
                text = f"{text[:offset]}  # {comments[key]}{text[offset:]}"
    return text


def _comment_offsets(mapping: yaml.Node, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each dotted key in order, with the offset in the text at which a comment may follow."""
    for key_node, value_node in mapping.value:
        key = prefix + key_node.value
        if isinstance(value_node, yaml.ScalarNode) or value_node.flow_style:
            yield key, value_node.end_mark.index
        else:
            yield key, key_node.end_mark.index + len(":")
            if isinstance(value_node, yaml.MappingNode):
                yield from _comment_offsets(value_node, f"{key}.")
