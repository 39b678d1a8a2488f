"""What a run stores for its report, and reading that back. The files are not trusted."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from seqmill.core.run_folder import RunFolder
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json

M = TypeVar("M", bound=BaseModel)
MetricsRow = dict[str, float]  # The finite numbers of one row of `metrics.jsonl`.


class CorpusStatistics(BaseModel):
    """The size of one training corpus or validation set, and its examples' lengths in tokens."""

    split: Literal["train", "valid"]
    name: str
    examples: int
    tokens: int
    share: float | None  # The corpus supplies this share of the examples in an epoch.
    lengths: tuple[int, int, int, int]  # These are the minimum, median, 95th percentile, maximum.
    histogram: list[int]  # The bins are even, from no tokens to the maximum.


class Statistics(BaseModel):
    """The statistics of all a run's data."""

    corpora: list[CorpusStatistics] = []
    notes: list[str] = []  # These say what was left out, truncated or unknown.


class AttentionMap(BaseModel):
    """The attention of one output's tokens over its source's, as `[output, source]` weights."""

    source: list[str]
    output: list[str]
    weights: list[list[float]]


class Shown(BaseModel):
    """One validation example with the model's output, as the report shows it."""

    set: str  # This is the name of its validation set.
    texts: dict[str, str]  # Each text is stored under its heading.
    attention: AttentionMap | None


class Samples(BaseModel):
    """A few outputs of the best model, and the update that the model is from."""

    step: int | None = None
    samples: list[Shown] = []


class Event(BaseModel):
    """One thing that happened to a run, such as a resumption or a skipped update."""

    time: str
    step: int
    kind: str
    text: str


@dataclass(frozen=True)
class RunContents:
    """Everything that the report shows of one run."""

    folder: RunFolder
    # Each row also has the `minutes` of training up to it.
    train: list[MetricsRow]
    valid: list[MetricsRow]
    events: list[Event]
    statistics: Statistics
    samples: Samples
    recipe: str  # This is the text of the run's recipe file.


def read_run(path: Path) -> RunContents:
    """Read the folder of a run that has begun. The run may still be writing to it."""
    folder = RunFolder(path)
    if not (folder.is_marked() and folder.recipe.is_file()):
        raise InputError(f"{path} is not the folder of a run that has begun")
    rows = _read_metrics(folder.metrics)
    return RunContents(
        folder=folder,
        train=rows["train"],
        valid=rows["valid"],
        events=read_events(folder),
        statistics=_read_or_default(Statistics, folder.statistics),
        samples=read_samples(folder),
        recipe=folder.recipe.read_text("utf-8", "replace"),
    )


def read_events(folder: RunFolder) -> list[Event]:
    """Return a run's events in order, without any that are damaged."""
    events = []
    for row in _read_json_lines(folder.events):
        with suppress(ValidationError):
            events.append(Event.model_validate(row))
    return events


def read_samples(folder: RunFolder) -> Samples:
    """Return the samples of a run's best model, or none if their file is missing or damaged."""
    return _read_or_default(Samples, folder.samples)


def _read_metrics(path: Path) -> dict[str, list[MetricsRow]]:
    """Return the `train` and `valid` rows of a metrics file, each with its `minutes` so far."""
    rows: dict[str, list[MetricsRow]] = {"train": [], "valid": []}
    training_seconds = 0.0
    for row in _read_json_lines(path):
        numbers = {
            name: value
            for name, value in row.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        if row.get("split") not in ("train", "valid") or "step" not in numbers:
            continue
        if row["split"] == "train":
            training_seconds += numbers.get("seconds", 0)
        rows[row["split"]].append(numbers | {"minutes": training_seconds / 60})
    return rows


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Return the objects in a JSON Lines file, or none if the file is missing.

    A line that a crash or a live run has left unfinished is skipped.
    """
    if not path.is_file():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            rows.append(row)
    return rows


def _read_or_default(schema: type[M], path: Path) -> M:
    """Return a JSON file's content as `schema`, or its defaults if that is missing or damaged."""
    try:
        return schema.model_validate(read_json(path))
    except (InputError, ValidationError):
        return schema()
