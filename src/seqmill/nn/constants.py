"""Which weights are promised not to change, and the copies of them that this makes safe to keep."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
_MAX_COPIED_BYTES = 2**30  # Weights beyond this total are multiplied as they are.


class Constant:
    """The copies of one weight in other layouts or precisions, each made on its first use."""

    def __init__(self) -> None:
        self.promises = 0  # This many `promising` contexts are open.
        self.is_kept = False  # Whether the copies outlive those contexts.
        self._lock = threading.Lock()
        self._copies: dict[Hashable, Any] = {}

    def copy(self, weight: Tensor, kind: Hashable, make: Callable[[Tensor], T]) -> T:
        """Return `make(weight)`, which is called only once for each `kind`."""
        with self._lock:
            if kind not in self._copies:
                # A copy that is made for a search may later be saved for a backward pass.
                with torch.inference_mode(False):
                    self._copies[kind] = make(weight.detach())
            return self._copies[kind]


_lock = threading.Lock()
_BY_ID: dict[int, Constant] = {}


def find(weight: Tensor) -> Constant | None:
    """Return a weight's copies if it is in a `promising` context, which may be any thread's."""
    constant = _BY_ID.get(id(weight))
    return constant if constant is not None and constant.promises else None


@contextmanager
def promising(models: Iterable[nn.Module]) -> Iterator[None]:
    """Allow copies of these models' weights. They go when this ends, so none can grow stale."""
    weights = _copiable_weights(models)
    with _lock:
        for weight in weights:
            _BY_ID.setdefault(id(weight), Constant()).promises += 1
    try:
        yield
    finally:
        with _lock:
            for weight in weights:
                constant = _BY_ID[id(weight)]
                constant.promises -= 1
                if not constant.promises and not constant.is_kept:
                    del _BY_ID[id(weight)]


def keep_copies(models: Iterable[nn.Module]) -> None:
    """Promise that these weights will never change, so that their copies last as long as they."""
    with _lock:
        for weight in _copiable_weights(models):
            _BY_ID.setdefault(id(weight), Constant()).is_kept = True
            weakref.finalize(weight, _BY_ID.pop, id(weight), None)


def _copiable_weights(models: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return as many of the fp32 weights on the CPU as may be copied, largest first."""
    weights = {id(weight): weight for model in models for weight in model.parameters()}
    free_bytes = _MAX_COPIED_BYTES
    copiable = []
    for weight in sorted(weights.values(), key=Tensor.numel, reverse=True):
        if weight.is_cpu and weight.dtype == torch.float32 and weight.nbytes <= free_bytes:
            free_bytes -= weight.nbytes
            copiable.append(weight)
    return copiable
