"""Checkpoints: a model folder, plus the optimiser's state and `checkpoint.json`.

`checkpoint.json` holds the run's state, the checksum of every other file, and a checksum of its
own. Every format keeps that envelope, so that damage is never mistaken for a newer format.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load_file
from torch import Tensor

from seqmill.errors import InputError, TrainingError
from seqmill.files import (
    check_format,
    checksum,
    discard,
    fingerprint,
    read_json,
    staged,
    write_json,
)
from seqmill.messages import log
from seqmill.parallel.strategy import Strategy
from seqmill.tasks.base import Task
from seqmill.tasks.folder import CONFIG, write_model, write_tensors
from seqmill.training.state import State

FORMAT = 1
_INDEX = "checkpoint.json"
_OPTIMISER = "optimiser.safetensors"


class Identity(BaseModel):
    """What decides a run, and so must hold for it to be resumed."""

    recipe: dict[str, Any]  # Resolved, by dotted key.
    given: list[str]  # The keys that the user set.
    data: dict[str, str | None]  # A digest of each corpus, by key.
    total_steps: int
    device_type: str


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    files: dict[str, str]  # Checksums by name.
    identity: Identity
    state: State

    def model_files(self) -> list[Path]:
        return [self.path / name for name in self.files if name != _OPTIMISER]

    def optimiser_state(self) -> dict[str, Tensor]:
        return load_file(self.path / _OPTIMISER)


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._damaged: list[Path] = []
        self.newest: Checkpoint | None = None
        for path in reversed(self._all()):
            self.newest = _read(path)
            if self.newest is not None:
                break
            self._damaged.append(path)
        if self._damaged and self.newest is None:
            raise InputError(
                f"every checkpoint in {folder} is damaged, so the run cannot be resumed; "
                "choose a new out, with model.init set to this run if its model is whole"
            )

    def drop_damaged(self) -> None:
        while self._damaged:
            discard(self._damaged.pop())

    def save(self, identity: Identity, state: State, task: Task, strategy: Strategy) -> Checkpoint:
        path = self._folder / f"step-{state.step}"
        state = state.model_copy(deep=True)
        if self.newest is not None and self.newest.path == path:
            # The tensors are the same as long as the step is.
            files = self.newest.files
            with staged(path / _INDEX) as draft:
                _write_index(draft, files, identity, state)
        else:
            weights = strategy.whole_model().state_dict()
            if not all(value.isfinite().all() for value in weights.values()):
                raise TrainingError(f"update {state.step} left weights that are not finite")
            self._folder.mkdir(exist_ok=True)
            with staged(path) as draft:
                draft.mkdir()
                write_model(draft, identity.recipe["task"], task, weights)
                write_tensors(draft / _OPTIMISER, strategy.optimiser_state(), like=draft / CONFIG)
                files = {file.name: checksum(file) for file in sorted(draft.iterdir())}
                _write_index(draft / _INDEX, files, identity, state)
        self.newest = Checkpoint(path, files, identity, state)
        return self.newest

    def prune(self, keep: int) -> None:
        for path in self._all()[:-keep]:
            discard(path)

    def _all(self) -> list[Path]:
        paths = [p for p in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", p.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def _write_index(path: Path, files: dict[str, str], identity: Identity, state: State) -> None:
    content = {
        "format": FORMAT,
        "files": files,
        "identity": identity.model_dump(),
        "state": state.model_dump(),
    }
    write_json(path, content | {"checksum": fingerprint(content)})


def _read(path: Path) -> Checkpoint | None:
    """The checkpoint, or None with a warning if it is damaged."""
    try:
        index = read_json(path / _INDEX)
    except InputError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        index = {}
    broken = [_INDEX]
    if index.pop("checksum", None) == fingerprint(index):
        check_format(index, FORMAT, path / _INDEX)
        broken = [
            name
            for name, expected in index["files"].items()
            if not (path / name).is_file() or checksum(path / name) != expected
        ]
    if broken:
        log.warning("%s is damaged or missing, so that checkpoint is passed over", path / broken[0])
        return None
    identity, state = Identity(**index["identity"]), State(**index["state"])
    return Checkpoint(path, index["files"], identity, state)
