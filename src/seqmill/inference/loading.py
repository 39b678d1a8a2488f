"""Loading a stored model, or an ensemble, as a predictor."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from seqmill.core.lora.base import digest_of
from seqmill.core.model_folder import ModelFolder
from seqmill.core.predictor import Predictor
from seqmill.core.protected_files import settings_files
from seqmill.core.registry import task_named_by_user
from seqmill.core.run_folder import RECIPE
from seqmill.core.table_layouts import TableLayout
from seqmill.core.task import Task
from seqmill.decode.options import Engine
from seqmill.inference.run_columns import read_table_layouts
from seqmill.nn.constants import keep_copies
from seqmill.utils.errors import InputError
from seqmill.utils.files import checksum, fingerprint, user_path
from seqmill.utils.hardware import Hardware
from seqmill.utils.memory import check_weights_fit, keep_freed_memory
from seqmill.utils.numbers import Precision


class LoadedModel(NamedTuple):
    """A model or an ensemble that is ready for use."""

    task: Task
    predictor: Predictor
    recipe: Path | None  # The run's `recipe.yaml`, if the model was named by its run folder.
    path: Path  # The folder of the first model's files.
    fingerprint: Callable[[], str]  # This gives a digest of all that decides the model's outputs.

    def table_layouts(self, options: Mapping[str, Any]) -> list[TableLayout]:
        """Return the layouts of the run's tables, or of those with the tags that `options` give."""
        layouts = read_table_layouts(self.path, self.task.recipe_type)
        for name in ("source_tag", "target_tag"):
            if tag := options.get(name):
                layouts = [x for x in layouts if getattr(x, name) == tag] or layouts
        return layouts


def check_loading_options(precision: str, engine: str, prefix: str = "") -> None:
    """Raise unless both options have known values. A message puts `prefix` before their names."""
    for name, value, choices in (("precision", precision, Precision), ("engine", engine, Engine)):
        if value not in get_args(choices):
            known = ", ".join(get_args(choices))
            raise InputError(f"{prefix}{name}={value}: should be one of {known}")


def load_model(
    locations: Sequence[str | os.PathLike[str]],
    device: str = "auto",
    precision: Precision = "fp32",
    task: str | None = None,
    engine: Engine = "seqmill",
) -> LoadedModel:
    """Load run folders, model folders, checkpoints or hub models onto a device, as one ensemble.

    `task` is a user's own `module:Class`, for a model whose task is not installed.
    """
    check_loading_options(precision, engine)
    if engine != "seqmill" and len(locations) > 1:
        raise InputError("the CTranslate2 engine takes one model, and not an ensemble")
    hardware = Hardware.choose(device, precision)
    task_type = task_named_by_user(task) if task else None
    folders = [ModelFolder.open(location, task_type) for location in locations]
    _check_ensemble(folders)
    check_weights_fit(sum(folder.parameter_count for folder in folders), "the ensemble")
    keep_freed_memory()

    first = folders[0]
    if engine == "seqmill":
        models = [hardware.for_inference(folder.load()) for folder in folders]
        keep_copies(models)
        predictor = first.task.predictor(models, hardware)
    else:
        from seqmill.interop.ct2.predictor import Ctranslate2Predictor  # Most users never need it.

        int8 = engine == "ctranslate2-int8"
        predictor = Ctranslate2Predictor(first.task, first.load(), hardware, int8)
    recipe = user_path(locations[0]) / RECIPE
    digest = partial(_fingerprint, [folder.path for folder in folders], precision, engine)
    return LoadedModel(
        first.task, predictor, recipe if recipe.is_file() else None, first.path, digest
    )


def _fingerprint(folders: Sequence[Path], precision: Precision, engine: Engine) -> str:
    """Return a digest of some models' weights, settings and tokenizers, and of how they are run."""
    files = [file for folder in folders for file in settings_files(folder)]
    return fingerprint([*map(digest_of, folders), *map(checksum, files)], precision, engine)


def _check_ensemble(folders: Sequence[ModelFolder]) -> None:
    """Raise unless all the models have one task and one vocabulary."""
    first = folders[0]
    for other in folders[1:]:
        same_vocabulary = other.task.tokenizer.fingerprint == first.task.tokenizer.fingerprint
        if not same_vocabulary or type(other.task) is not type(first.task):
            raise InputError(
                f"{first.path} and {other.path} cannot form an ensemble: their "
                f"{'tasks' if same_vocabulary else 'vocabularies'} differ"
            )
