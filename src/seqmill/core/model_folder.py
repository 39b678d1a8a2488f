"""The model folder: `config.json`, `model.safetensors` and a tokenizer file."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from seqmill.core.building import build_meta_model, build_model
from seqmill.core.migrations import MODEL_FOLDER
from seqmill.core.registry import BUILT_IN, FOR_HUB_MODELS, task_named_by_file, task_named_by_user
from seqmill.core.task import Task
from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.hub.download import could_be_on_hub, download
from seqmill.hub.pretrained import open_pretrained
from seqmill.recipe.parse import explain
from seqmill.utils.errors import InputError
from seqmill.utils.files import new_folder, read_json, write_json
from seqmill.utils.tensors import LazyFullTensor, write_tensors

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
Shapes = Mapping[str, torch.Size]


def write_description(folder: Path, name: str, task: Task) -> None:
    """Write all but the weights. `name` is the task's name, as the recipe gave it."""
    config = {"format": MODEL_FOLDER.version, "task": name, "settings": task.settings}
    write_json(folder / CONFIG, config)
    task.tokenizer.save(folder)


def write_model(out: Path, name: str, task: Task, weights: Mapping[str, Tensor]) -> None:
    """Make a new model folder."""
    with new_folder(out) as tmp_path:
        write_description(tmp_path, name, task)
        write_tensors(
            tmp_path / WEIGHTS, {key: LazyFullTensor.of(value) for key, value in weights.items()}
        )


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    task: Task
    _read: Callable[[Shapes], Iterable[tuple[str, Tensor]]]

    @classmethod
    def open(cls, location: str | os.PathLike[str], task_type: type[Task] | None = None) -> Self:
        """Read all but the weights: of a run, model or checkpoint folder, or of a hub model."""
        path = _locate(os.fspath(location))
        config = read_json(path / CONFIG)
        try:
            if isinstance(config.get("model_type"), str):
                if task_type and task_type.starts_from and task_type.kind is None:
                    task_type = task_named_by_user(task_type.starts_from[0])
                pretrained = open_pretrained(
                    path, os.fspath(location), task_type.kind if task_type else None
                )
                task_type = task_type or task_named_by_user(FOR_HUB_MODELS[pretrained.kind])
                return cls(path, task_type.from_hub(pretrained), pretrained.tensors)
            if not isinstance(config.get("task"), str) or "settings" not in config:
                raise InputError(
                    f"{path / CONFIG} describes no model of seqmill's or transformers'"
                )
            config = MODEL_FOLDER.upgrade(config, path / CONFIG)
            name = config["task"]
            if task_type and name in task_type.starts_from:
                task_type = None
            if (
                task_type
                and name in BUILT_IN
                and not issubclass(task_type, task_named_by_user(name))
            ):
                raise InputError(f"{location} is a model of task={name}, and not of this task")
            task_type = task_type or task_named_by_file(name, path)
            task = task_type(config["settings"], load_tokenizer(path))
            return cls(path, task, partial(_read_weights, path / WEIGHTS))
        except ValueError as error:
            reason = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"{path / CONFIG}: {reason}") from error

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        """By name. They are checked against the task's model."""
        outline = build_meta_model(self.task)
        return self._read({name: value.shape for name, value in outline.state_dict().items()})

    def load(self) -> Any:
        """The model with its weights, on the CPU."""
        model = build_model(self.task, seed=0)
        self.load_weights(model)
        return model.eval()

    def load_weights(self, model: nn.Module) -> None:
        state = model.state_dict()
        for name, value in self._read({name: value.shape for name, value in state.items()}):
            state[name].copy_(value)


def _locate(location: str) -> Path:
    path = Path(location).expanduser()
    if not path.exists() and could_be_on_hub(location):
        return download(location)
    if not path.is_dir():
        advice = "; for such files, use seqmill import" * (path.suffix in (".pt", ".hdf5"))
        raise InputError(f"{location} is not a run folder or a model folder{advice}")
    if (path / "model" / CONFIG).is_file():
        path /= "model"
    if not (path / CONFIG).is_file():
        raise InputError(f"{location} holds no model: it has no {CONFIG} or model/{CONFIG}")
    return path


def _read_weights(path: Path, shapes: Shapes) -> Iterable[tuple[str, Tensor]]:
    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    wanted = {name: list(shape) for name, shape in shapes.items()}
    found = {name: list(value.shape) for name, value in weights.items()}
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            raise InputError(
                f"{path} does not fit {CONFIG}: {name} is {found.get(name, 'missing')} "
                f"and should be {wanted.get(name, 'absent')}"
            )
    return weights.items()
