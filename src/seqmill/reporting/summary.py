"""The few facts about one run that its row in a ranked table is made from."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from seqmill.core.migrations import CHECKPOINT
from seqmill.core.registry import task_named_by_file
from seqmill.core.run_folder import RunFolder
from seqmill.data.tables.given import GivenTable, is_given
from seqmill.recipe.schema import Recipe
from seqmill.recipe.sources import from_mapping
from seqmill.reporting.contents import Conditions, RunContents, read_run
from seqmill.reporting.history import MetricsHistory
from seqmill.utils.errors import InputError
from seqmill.utils.files import checksum, fingerprint, read_json
from seqmill.utils.numbers import CountOrZero

State = Literal["finished", "failed", "stopped", "interrupted", "under way", "not started"]
Texts = dict[str, str]  # Settings by dotted key, each in one spelling, without those that are open.

_TOKENIZER_FILES = ("tokenizer.*", "words.json", "dict.*.txt", "vocab.*", "*.spm")
_YAML_FLOAT = re.compile(r"-?\d\.\d+e[-+]\d+")  # PyYAML writes Python's 1e-05 as 1.0e-05.


class RunSummary(BaseModel):
    """How far a run has come, and how its best model scores."""

    state: State
    reason: str = ""  # This says why the run failed.
    settings: Texts
    conditions: Conditions | None = None
    tokenizer: str | None = None  # This is a digest of the model's tokenizer files.
    step: CountOrZero = 0
    seconds: float = 0.0  # This is the time spent on updates.
    best_step: CountOrZero | None = None
    metrics: dict[str, float] = {}  # These are the best model's finite validation metrics.

    @property
    def metric(self) -> str:
        """The name of the metric that chose the best model."""
        return self.settings.get("valid.metric", "loss")

    def is_given(self, key: str) -> bool:
        """Return whether the user set a key, or the list that it is in, as far as that is known."""
        if self.conditions is None:
            return key in self.settings
        return any(f"{key}.".startswith(f"{given}.") for given in self.conditions.given)


class _Best(BaseModel):
    """The update and the validation metrics of a run's best model."""

    step: CountOrZero | None = None
    metrics: dict[str, float] = {}


class _State(BaseModel):
    """The part of a checkpoint's state that a summary needs."""

    step: CountOrZero
    best: _Best


class _Identity(Conditions):
    """The part of a checkpoint's identity that a summary needs."""

    total_steps: int


class _Checkpoint(BaseModel):
    """The part of a `checkpoint.json` that a summary needs."""

    identity: _Identity
    state: _State


def summarise(path: Path) -> RunSummary:
    """Return the summary of a run that has begun, whether or not it still has its checkpoints."""
    run = read_run(path, MetricsHistory())
    settings = as_texts(run.folder.read_recipe())
    checkpoint = _newest_checkpoint(run.folder)
    best = checkpoint.state.best if checkpoint else _best_by_logs(run)
    conditions = run.statistics.conditions
    if conditions is None and checkpoint is not None:
        stored = checkpoint.identity.model_dump() | {"higher_is_better": _direction(settings)}
        conditions = Conditions.model_validate(stored)
    state = _state_of(run, checkpoint)
    last_row = run.train[-1] if run.train else {}
    return RunSummary(
        state=state,
        reason=run.events[-1].text.removeprefix("Failed: ") if state == "failed" else "",
        settings=settings,
        conditions=conditions,
        tokenizer=_tokenizer_digest(run.folder.model),
        step=max(int(last_row.get("step", 0)), checkpoint.state.step if checkpoint else 0),
        seconds=60 * last_row.get("minutes", 0),
        best_step=best.step,
        metrics={name: value for name, value in best.metrics.items() if math.isfinite(value)},
    )


def as_texts(settings: Mapping[str, Any]) -> Texts:
    """Return a parsed or a stored recipe's values as texts, with stages and corpora by number."""
    flattened = from_mapping(settings)
    return {key: _as_text(value) for key, value in flattened.items() if value is not None}


def as_typed(key: str) -> str:
    """Return a full key as people type it, as `data.train.2` for `data.train.corpora.2.path`."""
    return re.sub(r"^(data\.\w+)(?:\.corpora(\.\d+))?(?:\.path$)?", r"\1\2", key)


def is_free(key: str, task: str) -> bool:
    """Return whether a key, or the list that it is in, may change when a task's run is resumed."""
    return f"{key}.".startswith(_free_prefixes(task))


@cache
def _free_prefixes(task: str) -> tuple[str, ...]:
    """Return a task's free keys, each with a final dot, or every task's if it is not installed."""
    schema = Recipe
    with suppress(InputError):
        schema = task_named_by_file(task, "a run").recipe_type
    return tuple(f"{key}." for key in schema.free_keys())


def _as_text(value: object) -> str:
    """Return a value as a command line would give it."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    if is_given(value):  # Each call and each run has a copy of such a table in a place of its own.
        return f"{GivenTable(str(value))}"
    if isinstance(value, str) and _YAML_FLOAT.fullmatch(value):
        return str(float(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _newest_checkpoint(folder: RunFolder) -> _Checkpoint | None:
    """Return the index of the newest checkpoint that has a readable one, without its tensors."""
    # A longer name has a higher number.
    paths = sorted(folder.checkpoints.glob("step-*"), key=lambda x: (len(x.name), x.name))
    for path in reversed(paths):
        index = path / "checkpoint.json"
        with suppress(InputError, ValidationError, KeyError, TypeError):
            return _Checkpoint.model_validate(CHECKPOINT.upgrade(read_json(index), index))
    return None


def _best_by_logs(run: RunContents) -> _Best:
    """Return the best model of a run whose checkpoints have been deleted."""
    positions = ("step", "epoch", "seconds", "minutes", "shorter_run")
    metrics = {name: value for name, value in run.best_row.items() if name not in positions}
    return _Best(step=run.samples.step, metrics=metrics) if metrics else _Best()


def _direction(settings: Texts) -> bool | None:
    """Return whether a higher `valid.metric` is better, or None if its task is not installed."""
    try:
        task_type = task_named_by_file(settings.get("task", ""), "a run")
    except InputError:
        return None
    return task_type.metrics.get(settings.get("valid.metric", "loss"))


def _state_of(run: RunContents, checkpoint: _Checkpoint | None) -> State:
    """Return how a run ended, or that it is under way."""
    match run.events[-1].kind if run.events else None:
        case "finished" | "stopped" | "failed" as ending:
            return ending
        case None if checkpoint and checkpoint.state.step >= checkpoint.identity.total_steps:
            return "finished"  # Its log of events is lost.
    return "under way" if run.folder.is_in_use() else "interrupted"


def _tokenizer_digest(model: Path) -> str | None:
    """Return a digest of the tokenizer in a model folder, or None if there is none."""
    files = sorted({path for pattern in _TOKENIZER_FILES for path in model.glob(pattern)})
    return fingerprint([checksum(path) for path in files if path.is_file()]) if files else None
