"""Writing safetensors one tensor at a time, with a checksum, and reading them back.

The library's writer needs every tensor at once, which a sharded model has no room for.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from seqmill.utils.errors import InputError

# The key in a file's metadata of the CRC-32 of all that follows the header. Being in the file, it
# cannot be parted from the tensors, and a program that saves them anew leaves it out.
_CHECKSUM_KEY = "crc32"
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
    names = _in_file_order(tensors)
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
    crc = 0
    with path.open("wb") as file:
        file.write(_encode_header(index, crc))
        for name in names:
            content = _bytes_of(tensors[name].fetch())
            crc = zlib.crc32(content, crc)
            file.write(content)
        file.seek(0)
        file.write(_encode_header(index, crc))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a safetensors file, and raise if they fail its checksum."""
    try:
        with safe_open(path, "pt") as file:
            stated_crc = (file.metadata() or {}).get(_CHECKSUM_KEY)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if stated_crc is not None:
        crc = 0
        for name in _in_file_order(tensors):
            crc = zlib.crc32(_bytes_of(tensors[name]), crc)
        if stated_crc != f"{crc:08x}":
            raise InputError(f"{path} is damaged: its content does not match its checksum")
    return tensors


def _in_file_order(tensors: Tensors | Mapping[str, Tensor]) -> list[str]:
    """Return the tensors' names with wider types first, which keeps every tensor aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))


def _encode_header(index: dict[str, Any], crc: int) -> bytes:
    """Return all that comes before the tensors in a file. Its length does not depend on `crc`."""
    content = {"__metadata__": {_CHECKSUM_KEY: f"{crc:08x}"}} | index
    header = json.dumps(content, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # The data must begin at a multiple of 8 bytes.
    return len(header).to_bytes(8, "little") + header


def _bytes_of(tensor: Tensor) -> memoryview:
    """Return a tensor's elements as bytes, without a copy if it lies in order on the CPU."""
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().data
