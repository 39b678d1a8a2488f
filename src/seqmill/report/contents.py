"""What a run keeps for its report, and reading that back. The files may be anyone's."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from seqmill.core.run_folder import RunFolder
from seqmill.recipe.parse import explain
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json

M = TypeVar("M", bound=BaseModel)
Figures = dict[str, float]


class CorpusStatistics(BaseModel):
    split: Literal["train", "valid"]
    name: str
    examples: int
    tokens: int
    share: float | None  # Of the examples in an epoch.
    lengths: tuple[int, int, int, int]  # The least, the median, the 95th percentile and the most.
    histogram: list[int]  # Even bins, from no tokens to the most.


class Statistics(BaseModel):
    corpora: list[CorpusStatistics] = []
    notes: list[str] = []  # What was left out, cut or unknown.


class Picture(BaseModel):
    source: list[str]
    output: list[str]
    weights: list[list[float]]


class Shown(BaseModel):
    set: str
    texts: dict[str, str]
    attention: Picture | None


class Samples(BaseModel):
    step: int = 0
    samples: list[Shown] = []


class Event(BaseModel):
    time: str
    step: int
    kind: str
    text: str


@dataclass(frozen=True)
class Contents:
    folder: RunFolder
    train: list[Figures]  # Each row's finite numbers, and the `minutes` of training up to it.
    valid: list[Figures]
    events: list[Event]
    statistics: Statistics
    samples: Samples
    recipe: str


def read_run(path: Path) -> Contents:
    folder = RunFolder(path)
    if not (folder.is_marked() and folder.recipe.is_file()):
        raise InputError(f"{path} is not the folder of a run that has begun")
    rows: dict[Any, list[Figures]] = {"train": [], "valid": []}
    seconds = 0.0
    for row in _objects(folder.metrics):
        figures = {k: x for k, x in row.items() if isinstance(x, int | float) and math.isfinite(x)}
        if row.get("split") in ("train", "valid") and "step" in figures:
            seconds += figures.get("seconds", 0) * (row["split"] == "train")
            rows[row["split"]].append(figures | {"minutes": seconds / 60})
    return Contents(
        folder,
        rows["train"],
        rows["valid"],
        [_checked(Event, row, folder.events) for row in _objects(folder.events)],
        _stored(Statistics, folder.statistics),
        _stored(Samples, folder.samples),
        folder.recipe.read_text("utf-8", "replace"),
    )


def _objects(path: Path) -> list[dict[str, Any]]:
    """A line that a crash or a live run has left unfinished is passed over."""
    found = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            found.append(json.loads(line))
        except (ValueError, RecursionError):
            continue
    return [row for row in found if isinstance(row, dict)]


def _stored(kind: type[M], path: Path) -> M:
    return _checked(kind, read_json(path), path) if path.is_file() else kind()


def _checked(kind: type[M], content: dict[str, Any], path: Path) -> M:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {explain(error)}") from None
