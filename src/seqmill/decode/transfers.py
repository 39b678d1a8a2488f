"""Moving small tensors between the host and the device, without making a search wait for either.

The host queues a GPU's work and runs ahead of it. Reading a tensor makes it wait until that queue
is empty, and so does `torch.tensor(..., device=...)`, or indexing with a list.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def runs_ahead(device: torch.device) -> bool:
    """Return whether the host runs ahead of this device, so that reading from it has a cost."""
    return device.type != "cpu"


def send(values: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a list, an array or a host tensor on the device. A GPU queues the copy."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def indices(values: Iterable[int], device: torch.device) -> Tensor:
    """Return integers that many steps will need, which are sent once. Never change the result."""
    return _indices(tuple(values), device)


@lru_cache(maxsize=64)
def _indices(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Send integers to the device, and remember the result."""
    return send(values, device, torch.long)


def read(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Return tensors as arrays, by a single copy from the device."""
    if not runs_ahead(tensors[0].device):
        return [tensor.detach().numpy() for tensor in tensors]
    parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    ends = np.cumsum([len(part) for part in parts])
    contents = np.split(torch.cat(parts).numpy(force=True), ends[:-1])
    return [
        content.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
        for content, tensor in zip(contents, tensors, strict=True)
    ]
