"""Checkpoints: a model folder, plus the optimiser's state and `checkpoint.json`.

`checkpoint.json` holds the run's state, the checksum of every other file, and a checksum of its
own. Every format keeps that envelope, so that damage is never mistaken for a newer format.
"""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load_file
from torch import Tensor

from seqmill.core.model_folder import WEIGHTS, write_description
from seqmill.parallel.strategy import Strategy
from seqmill.training.state import TrainState
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.files import (
    atomic_write,
    check_format,
    checksum,
    discard,
    fingerprint,
    read_json,
    write_json,
)
from seqmill.utils.messages import log
from seqmill.utils.tensors import LazyFullTensor, write_tensors

FORMAT = 1
_INDEX = "checkpoint.json"
_OPTIMISER = "optimiser.safetensors"
_PROCESSES = "processes.safetensors"
_LANES = "lanes.safetensors"


class RunFingerprint(BaseModel):
    """What decides a run, and so must hold for it to be resumed."""

    recipe: dict[str, Any]  # Resolved, by dotted key.
    given: list[str]  # The keys that the user set.
    data: dict[str, str | None]  # A digest of each corpus, by key.
    total_steps: int
    device_type: str
    processes: int = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    files: dict[str, str]  # Checksums by name.
    identity: RunFingerprint
    state: TrainState

    def model_files(self) -> list[Path]:
        others = _OPTIMISER, _PROCESSES, _LANES
        return [self.path / name for name in self.files if name not in others]

    def restore(self, strategy: Strategy) -> None:
        processes = load_file(self.path / _PROCESSES) if _PROCESSES in self.files else {}
        strategy.restore(load_file(self.path / _OPTIMISER), processes)
        if _LANES in self.files:
            strategy.streams.states.copy_(load_file(self.path / _LANES)["states"])


def read_checkpoint(path: Path) -> Checkpoint:
    """Read one that is known to be whole."""
    index = read_json(path / _INDEX)
    return Checkpoint(
        path, index["files"], RunFingerprint(**index["identity"]), TrainState(**index["state"])
    )


class Checkpoints:
    """The `checkpoints/` folder of a run. Only `save` is for any process but the leader."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._damaged: list[Path] = []
        self.newest: Checkpoint | None = None

    def find_newest(self) -> None:
        for path in reversed(self.all()):
            if is_intact(path):
                self.newest = read_checkpoint(path)
                return
            self._damaged.append(path)
        if self._damaged:
            raise InputError(
                f"every checkpoint in {self._folder} is damaged, so the run cannot be resumed; "
                "choose a new out, with model.init set to this run if its model is whole"
            )

    def drop_damaged(self) -> None:
        while self._damaged:
            discard(self._damaged.pop())

    def save(self, identity: RunFingerprint, state: TrainState, strategy: Strategy) -> Checkpoint:
        """Collective. The leader writes, while the others hand it their parts."""
        path = self._folder / f"step-{state.step}"
        state = state.model_copy(deep=True)
        files = {}
        if self.newest is not None and self.newest.path == path:
            files = self.newest.files  # The tensors are the same as long as the step is.
            if strategy.group.is_main:
                with atomic_write(path / _INDEX) as tmp_path:
                    _write_index(tmp_path, files, identity, state)
        elif strategy.group.is_main:
            self._folder.mkdir(exist_ok=True)
            with atomic_write(path) as tmp_path:
                tmp_path.mkdir()
                write_description(tmp_path, identity.recipe["task"], strategy.task)
                _write_tensor_files(tmp_path, strategy, state.step)
                files = {file.name: checksum(file) for file in sorted(tmp_path.iterdir())}
                _write_index(tmp_path / _INDEX, files, identity, state)
        else:
            _write_tensor_files(None, strategy, state.step)
        self.newest = Checkpoint(path, files, identity, state)
        return self.newest

    def prune(self, keep: int) -> None:
        for path in self.all()[:-keep]:
            discard(path)

    def all(self) -> list[Path]:
        paths = [p for p in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", p.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def _write_index(
    path: Path, files: dict[str, str], identity: RunFingerprint, state: TrainState
) -> None:
    content = {
        "format": FORMAT,
        "files": files,
        "identity": identity.model_dump(),
        "state": state.model_dump(),
    }
    write_json(path, content | {"checksum": fingerprint(content)})


def _write_tensor_files(folder: Path | None, strategy: Strategy, step: int) -> None:
    def finite(tensor: LazyFullTensor) -> Tensor:
        value = tensor.fetch()
        if not value.isfinite().all():
            raise TrainingError(f"update {step} left weights that are not finite")
        return value

    with strategy.with_ema_weights():
        weights = {n: x._replace(fetch=partial(finite, x)) for n, x in strategy.weights().items()}
        write_tensors(folder and folder / WEIGHTS, weights)
        write_tensors(folder and folder / _OPTIMISER, strategy.optimiser_state())
        if processes := strategy.process_state():
            write_tensors(folder and folder / _PROCESSES, processes)
    if len(states := strategy.streams.states):
        write_tensors(folder and folder / _LANES, {"states": LazyFullTensor.of(states)})


def is_intact(path: Path) -> bool:
    """Check a checkpoint's every byte, and warn if it is damaged."""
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
    return not broken
