"""From a task's name to its class."""

import importlib
from importlib.metadata import entry_points
from typing import Any

from seqmill.core.task import Task
from seqmill.recipe.parse import suggestion
from seqmill.utils.errors import InputError

_BUILT_IN = {
    "seq2seq": "seqmill.tasks.seq2seq.task:Seq2Seq",
    "causal_lm": "seqmill.tasks.causal_lm.task:CausalLm",
    "bert": "seqmill.tasks.encoder.bert.task:Bert",
    "rerank": "seqmill.tasks.encoder.rerank.task:Rerank",
    "songnet": "seqmill.tasks.songnet.task:SongNet",
    "elmo": "seqmill.tasks.elmo.task:Elmo",
    "maskgan": "seqmill.tasks.maskgan.task:MaskGan",
    "mask_predict": "seqmill.tasks.seq2seq.mask_predict.task:MaskPredict",
}
BUILT_IN = tuple(_BUILT_IN)
FOR_HUB_MODELS = {
    "seq2seq": "seq2seq",
    "causal": "causal_lm",
    "masked": "bert",
    "scoring": "rerank",
}


class UnknownTaskError(InputError):
    """A stored model names a task that is neither built in nor installed."""


def task_named_by_user(name: object) -> type[Task]:
    """The task of a `task=` setting, which may be `module:Class`."""
    known = _known()
    if name is None:
        raise InputError(f"task is missing; set it to one of: {', '.join(known)}")
    if not isinstance(name, str) or (name not in known and ":" not in name):
        hint = suggestion(str(name), known) or f"; the tasks are: {', '.join(known)}"
        raise InputError(f"task={name}: there is no such task{hint}")
    return _import(known.get(name, name))


def task_named_by_file(name: str, source: object) -> type[Task]:
    """The task of a stored model. A file cannot choose what is imported."""
    known = _known()
    if name not in known and name not in known.values():
        raise UnknownTaskError(
            f"{source} needs the task {name}, which is not installed; install it, or if you "
            f"trust its code, name it yourself, as in --task {name}"
        )
    return _import(known.get(name, name))


def _known() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="seqmill.tasks")} | _BUILT_IN


def import_named(key: str, target: str) -> Any:
    """What the user names as `module:name`, in one of a recipe's `code_keys`."""
    module, _, name = target.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"{key}={target}: {error}") from error


def _import(target: str) -> type[Task]:
    found = import_named("task", target)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"task={target}: not a subclass of seqmill.Task")
    return found
