"""Writing safetensors one tensor at a time.

The library's writer needs every tensor at once, which a sharded model has no room for.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class LazyFullTensor(NamedTuple):
    """A whole tensor that is produced only on `fetch`.

    Fetching may gather shards from several ranks, so all ranks must fetch in the same order.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Wrap a tensor that this process already holds whole."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)


Tensors = Mapping[str, LazyFullTensor]


def write_tensors(path: Path | None, tensors: Tensors) -> None:
    """Write the tensors to a safetensors file, fetching one at a time.

    A rank that does not write passes None, and only takes part in each fetch.
    """
    # Putting wider types first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    if path is None:
        for name in names:
            tensors[name].fetch()
        return
    index = {}
    end = 0
    for name in names:
        shape, dtype, _ = tensors[name]
        start = end
        end += math.prod(shape) * dtype.itemsize
        index[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # The data must begin at a multiple of 8 bytes.
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(tensors[name].fetch().cpu().reshape(-1).view(torch.uint8).numpy().data)
