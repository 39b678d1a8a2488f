"""Where and in what precision tensors are computed."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import torch

from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted

Precision = Literal["auto", "fp32", "bf16", "fp16"]
T = TypeVar("T")
U = TypeVar("U")
_MOST_BATCHES_AT_ONCE = 8
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision  # Never "auto". Weights are fp32 whatever this is.

    @classmethod
    def choose(cls, device: str = "auto", precision: Precision = "auto", turn: int = 0) -> Self:
        """`turn` is this process's number among those on its machine, and picks its GPU."""
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and torch.cuda.device_count() > 1:
            device = f"cuda:{turn}"
        present = ["cpu"] + ["mps"] * torch.backends.mps.is_available()
        if gpus := torch.cuda.device_count():
            present += ["cuda", *(f"cuda:{index}" for index in range(gpus))]
        if device not in present:
            raise InputError(f"there is no device {device} here, only {', '.join(present)}")
        chosen = torch.device("cuda:0" if device == "cuda" else device)
        has_bf16 = chosen.type == "cuda" and torch.cuda.get_device_capability(chosen) >= (8, 0)
        if precision == "auto":
            precision = "bf16" if has_bf16 else "fp16" if chosen.type == "cuda" else "fp32"
        elif precision == "bf16" and chosen.type == "cuda" and not has_bf16:
            raise InputError(f"train.precision=bf16: the GPU {device} has no bf16; use fp16")
        return cls(chosen, precision)

    @property
    def multiplies_in_bf16(self) -> bool:
        """Whether this is a CPU with instructions for that, and a PyTorch that uses them."""
        if self.device.type != "cpu" or not torch.backends.mkldnn.is_available():
            return False
        return torch.cpu._is_avx512_bf16_supported()

    def __str__(self) -> str:
        where = str(self.device)
        if self.device.type == "cpu":
            where += f" ({counted(torch.get_num_threads(), 'thread')})"
        return f"{where}, {self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        """Of matrix products."""
        return _HALVES.get(self.precision, torch.float32)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def for_inference(self, model: torch.nn.Module) -> torch.nn.Module:
        """Move a model to the device, with the weights that autocast would convert converted."""
        for layer in model.modules():
            if self.precision != "fp32" and isinstance(layer, torch.nn.Linear):
                layer.to(self.dtype)
        return model.to(self.device)

    def infer_each(self, function: Callable[[T], U], batches: Sequence[T]) -> list[U]:
        """A CPU takes several batches at once, since a decoding step is too small to share well."""

        def infer(batch: T) -> U:
            with torch.inference_mode(), self.autocast():
                return function(batch)

        threads = torch.get_num_threads()
        workers = min(threads, len(batches), _MOST_BATCHES_AT_ONCE)
        if self.device.type != "cpu" or workers < 2:
            return [*map(infer, batches)]
        pool = ThreadPoolExecutor(workers, "seqmill-infer", _use_threads, (threads // workers,))
        try:
            return [*pool.map(infer, batches)]
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def pin_memory(self, inputs: T) -> T:
        """Pin host tensors, so that sending them to a GPU does not wait for the GPU."""
        if self.device.type != "cuda":
            return inputs
        with torch.cuda.device(self.device):
            return _each_tensor(inputs, lambda tensor: tensor.pin_memory())

    def to_device(self, inputs: T) -> T:
        """Move the tensors in any nest of tuples, lists and dictionaries to the device."""
        asynchronous = self.device.type == "cuda"
        return _each_tensor(inputs, lambda x: x.to(self.device, non_blocking=asynchronous))

    def micro_tokens(self, bytes_per_token: int, trained: int, frozen: int) -> int:
        """Return a micro-batch size that should fit in memory, in tokens, as a power of two.

        `bytes_per_token` is the activation memory of one token. `trained` and `frozen` count the
        parameters of each kind that this process holds.
        """
        if self.device.type == "cuda":
            # A trained parameter has a weight, a gradient, two moments and a half-precision copy.
            # A frozen one has only its weight.
            free_bytes = int(self.total_bytes() - 18 * trained - 4 * frozen) // 2
            limit = 2**16
        else:
            free_bytes = 2**29
            # More than a thousand rows for each thread only spill out of the cache.
            limit = 2**10 * min(2, torch.get_num_threads())
        tokens_that_fit = max(256, free_bytes // bytes_per_token)
        return min(limit, 1 << (tokens_that_fit.bit_length() - 1))

    def total_bytes(self) -> float:
        """The device's memory; infinite where that cannot be learnt."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        if sys.platform == "win32":
            return math.inf
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def peak_megabytes(self) -> float | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e6
        if sys.platform == "win32":
            return None
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call takes up the default, and would undo ours.
    torch.set_num_threads(count)


@contextmanager
def keeping_threads() -> Iterator[None]:
    """Around a library that shares OpenMP with torch and sets its threads, as CTranslate2 does."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def keep_freed_memory(largest_bytes: int = 2**25) -> None:
    """Have glibc reuse freed tensors, instead of returning them and faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, largest_bytes)
        libc.mallopt(trim_threshold, 32 * largest_bytes)
        release_freed_memory()


def release_freed_memory() -> None:
    """Give back what `keep_freed_memory` has kept, after work whose like will not come again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for this; the CPU and MPS allocators have only their words."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("can't allocate memory", "not enough memory", "std::bad_alloc", "out of memory")
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def tensors_in(item: object) -> list[torch.Tensor]:
    """Those in any nest of tuples, lists and dictionaries."""
    if isinstance(item, dict | tuple | list):
        parts = item.values() if isinstance(item, dict) else item
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [item] if isinstance(item, torch.Tensor) else []


def _each_tensor(item: T, change: Any) -> T:
    result: Any = item
    if isinstance(item, torch.Tensor):
        result = change(item)
    elif isinstance(item, dict):
        result = {key: _each_tensor(value, change) for key, value in item.items()}
    elif isinstance(item, tuple | list):
        parts = [_each_tensor(part, change) for part in item]
        result = type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return result
