"""The points of a grid, each with the checked settings of one run."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np

from seqmill.recipe.sources import Settings, from_mapping, merged
from seqmill.reporting.summary import Texts, as_texts
from seqmill.training.setup.request import Request, read_request, users_settings
from seqmill.utils import limits
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted, shown

_SWEEPS_OWN_KEYS = ("out", "data.cache")
_EXAMPLE = "--vary optim.lr=0.001,0.003, or in Python vary={'optim.lr': [0.001, 0.003]}"


@dataclass(frozen=True)
class Point:
    """One combination of the varied values, laid over the rest of the recipe."""

    label: str  # The combination as the user wrote it, for messages.
    request: Request  # Its `out` is still the sweep's.
    given: Texts  # The settings that the user gave, without those that are the sweep's own.
    values: Texts  # The same settings over the schema's defaults.
    varied: list[str]  # The full keys that the combination sets.


def make_points(base: Settings, vary: Mapping[str, Iterable[Any]]) -> list[Point]:
    """Return every combination, with the last key changing fastest, and raise on a bad one."""
    choices = _checked_choices(vary)
    points: dict[frozenset[tuple[str, str]], Point] = {}
    for combination in product(*choices.values()):
        point = _make_point(base, dict(zip(choices, combination, strict=True)))
        twin = points.setdefault(frozenset(point.values.items()), point)
        if twin is not point:
            raise InputError(
                f"--vary gives the same run twice, as {twin.label} and as {point.label}; "
                "leave one value out"
            )
    return list(points.values())


@contextmanager
def naming_point(label: str) -> Iterator[None]:
    """Begin each `InputError` inside this context with the combination that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"in the run with {label}: {error}") from error


def _checked_choices(vary: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    """Return the values of each key as a list, and raise unless they make a grid."""
    if not isinstance(vary, Mapping) or not vary:
        raise InputError(f"a sweep needs a key to vary, as in {_EXAMPLE}")
    choices = {}
    for key, values in vary.items():
        if key in _SWEEPS_OWN_KEYS:
            raise InputError(f"--vary {key}: a sweep has one {key} for all of its runs")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"vary: {shown(key)} needs a list of values, not {quoted(values)}")
        # NumPy's and pandas' numbers become Python's.
        first_values = islice(values, limits.SWEEP_RUNS + 1)
        choices[key] = [x.item() if isinstance(x, np.generic) else x for x in first_values]
        if not choices[key]:
            raise InputError(f"vary: {shown(key)} has no values")
    if math.prod(map(len, choices.values())) > limits.SWEEP_RUNS:
        raise InputError(f"--vary: the grid is over the limit of {limits.SWEEP_RUNS:,} runs")
    return choices


def _make_point(base: Settings, combination: dict[str, Any]) -> Point:
    """Return the point at which each varied key has one of its values."""
    label = " ".join(
        f"{shown(key)}={'null' if value is None else shown(value)}"
        for key, value in combination.items()
    )
    with naming_point(label):
        overrides = from_mapping(combination)
        request = read_request(merged(base, overrides))
    given, values = as_texts(users_settings(request)), as_texts(request.recipe.flat())
    for key in _SWEEPS_OWN_KEYS:
        given.pop(key, None)
    known = from_mapping(request.recipe.flat())
    varied = [full for key in overrides for full in _full_keys(key, given, known)]
    return Point(label, request, given, values, varied)


def _full_keys(key: str, given: Texts, known: Settings) -> list[str]:
    """Return the keys that one typed key sets, as `data.train.path` for `data.train`."""
    key = re.sub(r"^(data\.\w+)(?=\.\d)", r"\1.corpora", key)
    if keys := [full for full in given if f"{full}.".startswith(f"{key}.")]:
        return keys
    return [f"{key}.path" if f"{key}.path" in known else key]
