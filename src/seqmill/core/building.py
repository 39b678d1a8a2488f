"""Building a task's model, with real weights or as a meta model that takes no memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from seqmill.core.task import Task
from seqmill.nn.dropout import seed_dropout


def build_model(task: Task, seed: int) -> nn.Module:
    """Build a task's model from a seed, leaving the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model: nn.Module = task.build_model()
    seed_dropout(model, keep_existing=True)
    return model


def build_meta_model(task: Task) -> nn.Module:
    """Build a model whose weights have the right shapes and no values."""
    with _MetaInit():
        return build_model(task, 0)


class _MetaInit(TorchFunctionMode):
    """Puts new weights on the meta device, and skips their initialisation.

    Computing on that device would import torch's compiler, which takes seconds.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            return function(*args, **kwargs | {"device": "meta"})
        if function is nn.init.normal_:
            return kwargs["tensor"]
        return function(*args, **kwargs)
