"""The model folder: `config.json`, `model.safetensors` and a tokenizer file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from seqmill.data.vocabulary import load_tokenizer
from seqmill.errors import InputError
from seqmill.files import check_format, new_folder, read_json, write_json
from seqmill.recipe.parse import explain
from seqmill.tasks.base import Task
from seqmill.tasks.registry import task_named_by_file
from seqmill.tensors import Whole, write_tensors

FORMAT = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def write_description(folder: Path, name: str, task: Task) -> None:
    """Write all but the weights. `name` is the task's name, as the recipe gave it."""
    write_json(folder / CONFIG, {"format": FORMAT, "task": name, "settings": task.settings})
    task.tokenizer.save(folder)


def write_model(out: Path, name: str, task: Task, weights: Mapping[str, Tensor]) -> None:
    """Make a new model folder."""
    with new_folder(out) as draft:
        write_description(draft, name, task)
        write_tensors(draft / WEIGHTS, {key: Whole.of(value) for key, value in weights.items()})


def build_model(task: Task, seed: int) -> nn.Module:
    """Build a task's model from a seed, leaving the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model: nn.Module = task.build_model()
    return model


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    task: Task

    @classmethod
    def open(cls, location: str | os.PathLike[str], task_type: type[Task] | None = None) -> Self:
        """Read all but the weights, from a run, model or checkpoint folder."""
        path = Path(location).expanduser()
        if not path.is_dir():
            advice = "; for fairseq's checkpoints, use seqmill import" * (path.suffix == ".pt")
            raise InputError(f"{location} is not a run folder or a model folder{advice}")
        if (path / "model" / CONFIG).is_file():
            path /= "model"
        if not (path / CONFIG).is_file():
            raise InputError(f"{location} holds no model: it has no {CONFIG} or model/{CONFIG}")
        config = read_json(path / CONFIG)
        if not isinstance(config.get("task"), str) or "settings" not in config:
            raise InputError(f"{path / CONFIG} does not describe a seqmill model")
        check_format(config, FORMAT, path / CONFIG)
        task_type = task_type or task_named_by_file(config["task"], path)
        try:
            return cls(path, task_type(config["settings"], load_tokenizer(path)))
        except ValueError as error:
            reason = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"{path / CONFIG}: {reason}") from error

    def load(self) -> Any:
        """The model with its weights, on the CPU."""
        model = build_model(self.task, seed=0)
        self.load_weights(model)
        return model.eval()

    def load_weights(self, model: nn.Module) -> None:
        path = self.path / WEIGHTS
        try:
            weights = load_file(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        wanted = {name: list(value.shape) for name, value in model.state_dict().items()}
        found = {name: list(value.shape) for name, value in weights.items()}
        for name in sorted(wanted | found):
            if wanted.get(name) != found.get(name):
                raise InputError(
                    f"{path} does not fit {CONFIG}: {name} is {found.get(name, 'missing')} "
                    f"and should be {wanted.get(name, 'absent')}"
                )
        model.load_state_dict(weights)
