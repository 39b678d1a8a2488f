"""The device memory and the CUDA graphs that a decoder's searches keep between batches."""

import math
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmill.utils import graphs

_MIN_ENTRIES = 2**20  # No buffer is smaller, so that single sentences seldom outgrow one.
_MAX_STEPS = 256


class Workspace(threading.local):
    """Named buffers, and the steps that were captured over them, for one search at a time.

    Every shape is a view of the same buffers, so they take the memory of the largest batch alone.
    A graph reads the weights where they lie: they may change in place, but must not be replaced.
    Each thread has a workspace of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[Hashable, Tensor] = {}
        self._recorder: graphs.Recorder | None = None
        self.steps: dict[Hashable, Any] = {}  # The key is every size that a step depends on.

    def buffer(self, name: Hashable, dtype: torch.dtype, *shape: int) -> Tensor:
        """Return a view of a buffer, which holds zeros or whatever was last written there.

        If the buffer is too small, it is replaced, and all the steps are forgotten.
        """
        size = math.prod(shape)
        key = (name, dtype)
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._forget_steps()
            self._buffers.pop(key, None)
            entries = max(size, _MIN_ENTRIES)
            self._buffers[key] = torch.zeros(entries, dtype=dtype, device=self._device)
        return self._buffers[key][:size].view(shape)

    def graph(self, work: graphs.Work) -> graphs.Graph:
        """Return a graph for a new entry of `steps`, once the work's buffers have all been made."""
        if len(self.steps) >= _MAX_STEPS:
            self._forget_steps()
        self._recorder = self._recorder or graphs.new_recorder(self._device)
        return graphs.Graph(work, self._recorder)

    def release(self) -> None:
        """Free the buffers and the graphs."""
        self._forget_steps()
        self._buffers.clear()

    def _forget_steps(self) -> None:
        """Free the graphs, and with them their recorder, whose memory pool cannot outlive them."""
        self.steps.clear()
        self._recorder = None


class Room(NamedTuple):
    """What a search asks of a KV cache before it begins."""

    slots: int = 0  # Each sentence gets so many beyond its prompt. A full cache doubles.
    workspace: Workspace | None = None  # With one, steps have few shapes and are captured.
