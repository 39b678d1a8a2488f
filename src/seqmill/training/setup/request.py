"""What the user asked for, checked as far as it can be without reading a file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from seqmill.core.registry import task_named_by_user
from seqmill.core.run_folder import RECIPE, RunFolder
from seqmill.core.task import Task
from seqmill.parallel.cluster import RankInfo
from seqmill.recipe.parse import known_settings, parse
from seqmill.recipe.schema import Recipe
from seqmill.recipe.sources import Settings, Source, from_file, from_mapping, merged
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted


@dataclass(frozen=True)
class Request:
    task_type: type[Task]
    given: Settings
    recipe: Recipe
    out: Path
    hardware: Hardware
    processes: int  # Over all machines.


def merge_settings(recipe: Source, overrides: Mapping[str, Any] | None) -> Settings:
    """A recipe file or mapping, with the overrides laid over it."""
    if not isinstance(recipe, str | os.PathLike):
        return merged(from_mapping(recipe or {}), from_mapping(overrides or {}))
    path = Path(recipe)
    base = from_file(path)
    if path.name == RECIPE and RunFolder(path.parent).is_marked():
        base["out"] = str(path.parent)  # The run may have moved since it wrote this.
    return merged(base, from_mapping(overrides or {}))


def read_request(settings: Settings, rank_info: RankInfo | None = None) -> Request:
    if "task" not in settings:  # Perhaps it is misspelt.
        known_settings(Recipe, {key: None for key in settings if "." not in key})
    task_type = task_named_by_user(settings.get("task"))
    given = known_settings(task_type.recipe_type, settings)
    recipe = parse(task_type.recipe_type, given)
    recipe.data.check_given()
    if recipe.out is None:
        raise InputError("out is missing; name a folder for the run, as in out=runs/first")
    if recipe.valid.metric not in task_type.metrics:
        choices = ", ".join(task_type.metrics)
        raise InputError(f"valid.metric={recipe.valid.metric}: should be one of {choices}")
    if recipe.valid.patience and not recipe.data.validation_sets():
        raise InputError("valid.patience needs data.valid")
    processes = rank_info.world_size if rank_info else recipe.parallel.processes
    hardware = _hardware(recipe, rank_info, processes)
    return Request(task_type, given, recipe, Path(recipe.out).expanduser(), hardware, processes)


def users_settings(request: Request) -> Settings:
    """What was given, as plain JSON for other processes."""
    values = request.recipe.flat()
    return {key: values[key] for key in request.given}


def without_validation(settings: Settings) -> Settings:
    schema = task_named_by_user(settings.get("task")).recipe_type if "task" in settings else Recipe
    return merged(settings, schema.model_fields["data"].default.unvalidated())


def _hardware(recipe: Recipe, rank_info: RankInfo | None, processes: int) -> Hardware:
    device, gpus = recipe.train.device, torch.cuda.device_count()
    if processes > 1 and device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"train.device={device} is one device, and there are {processes} processes; "
            "use cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    # An outside launcher may show each process only its own GPU.
    if rank_info is None and device != "cpu" and 0 < gpus < processes:
        raise InputError(
            f"parallel.processes={processes} needs a GPU for each, and this machine has "
            f"{counted(gpus, 'GPU')}; use fewer, or train.device=cpu"
        )
    return Hardware.choose(device, recipe.train.precision, rank_info.local_rank if rank_info else 0)
