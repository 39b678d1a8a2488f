"""The device and the precision that tensors are computed in, and the use of its memory."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from seqmill.utils.errors import InputError
from seqmill.utils.memory import process_bytes
from seqmill.utils.messages import counted
from seqmill.utils.numbers import Precision
from seqmill.utils.pausing import between_steps, current_between_steps

T = TypeVar("T")
U = TypeVar("U")
_MAX_CONCURRENT_BATCHES = 8
_OMP_PAUSE_SOFT = 1
_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Only torch's CUDA allocator has a class for running out of memory. The CPU's and MPS's allocators,
# the CUDA runtime, cuBLAS, cuDNN and NCCL can be known only by their messages.
_OUT_OF_MEMORY_SIGNS = (
    *("can't allocate memory", "not enough memory", "std::bad_alloc", "out of memory"),
    *("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED", "Failed to CUDA calloc"),
    *("Failed to CUDA malloc", "Failed to CUDA host alloc"),
)
# This is oneDNN's whole message. One that goes on to name a "descriptor" has other causes.
NO_ROOM_FOR_KERNEL = "could not create a primitive"


@dataclass(frozen=True)
class Hardware:
    """The device that a process computes on, and its choice of fp32 or mixed precision."""

    device: torch.device
    precision: Precision  # This is never "auto". Weights are trained in fp32 whatever it is.

    @classmethod
    def choose(cls, device: str = "auto", precision: Precision = "auto", turn: int = 0) -> Self:
        """Resolve "auto" in a device name and a precision, and raise if either is unavailable.

        `turn` is the local rank of this process, which picks among the GPUs that it sees. A
        launcher may show each process all of a machine's GPUs, or only its own.
        """
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and torch.cuda.device_count() > 1:
            device = f"cuda:{turn % torch.cuda.device_count()}"
        available = _list_devices()
        if device not in available:
            raise InputError(f"there is no device {device} here, only {', '.join(available)}")
        chosen = torch.device("cuda:0" if device == "cuda" else device)
        if chosen.type == "cuda" and torch.version.cuda:
            _check_build_suits(chosen)
        has_bf16 = chosen.type == "cuda" and torch.cuda.get_device_capability(chosen) >= (8, 0)
        if precision == "auto" and chosen.type == "cuda":
            precision = "bf16" if has_bf16 else "fp16"
        elif precision == "auto":
            precision = "fp32"
        elif precision == "bf16" and chosen.type == "cuda" and not has_bf16:
            raise InputError(f"train.precision=bf16: the GPU {device} has no bf16; use fp16")
        return cls(chosen, precision)

    @property
    def multiplies_in_bf16(self) -> bool:
        """Whether the device is a CPU with bf16 instructions, which this PyTorch can use."""
        if self.device.type != "cpu" or not torch.backends.mkldnn.is_available():
            return False
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def __str__(self) -> str:
        name = str(self.device)
        if self.device.type == "cpu":
            name += f" ({counted(torch.get_num_threads(), 'thread')})"
        return f"{name}, {self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that matrix products are computed in."""
        return _HALF_DTYPES.get(self.precision, torch.float32)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Make the device current for a forward pass, and enter mixed precision unless in fp32."""
        with current_device(self.device):
            if self.precision == "fp32":
                yield
                return
            try:
                with torch.autocast(self.device.type, self.dtype):
                    yield
            finally:
                # Inside any other autocast, even one that is off, torch keeps its half-precision
                # copies of the weights, and the next pass would not see an update.
                torch.clear_autocast_cache()

    def for_inference(self, model: torch.nn.Module) -> torch.nn.Module:
        """Move a model to the device, and cast its linear layers so that autocast need not."""
        for layer in model.modules():
            if self.precision != "fp32" and isinstance(layer, torch.nn.Linear):
                layer.to(self.dtype)
        return model.to(self.device)

    def infer_each(self, function: Callable[[T], U], batches: Sequence[T]) -> list[U]:
        """Return `function(batch)` for each batch in order, under inference mode and autocast.

        A CPU runs several batches at once, since one decoding step is too small to keep all its
        threads busy.
        """
        pause = current_between_steps()

        def infer(batch: T) -> U:
            """Apply the function to one batch, under inference mode and autocast."""
            pause()
            with between_steps(pause), torch.inference_mode(), self.autocast():
                return function(batch)

        threads = torch.get_num_threads()
        workers = min(threads, len(batches), _MAX_CONCURRENT_BATCHES)
        if self.device.type != "cpu" or workers < 2:
            return [infer(batch) for batch in batches]
        pool = ThreadPoolExecutor(
            workers, "seqmill-infer", initializer=set_threads, initargs=(threads // workers,)
        )
        try:
            return list(pool.map(infer, batches))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def pin_memory(self, inputs: T) -> T:
        """Pin host tensors, so that sending them to a GPU does not wait for the GPU."""
        if self.device.type != "cuda":
            return inputs
        with torch.cuda.device(self.device):
            return map_tensors(inputs, lambda tensor: tensor.pin_memory())

    def to_device(self, inputs: T, copy: bool = False) -> T:
        """Move the tensors in any nest of tuples, lists and dictionaries to the device.

        With `copy`, the results are new tensors even where they were there already.
        """
        on_cuda = self.device.type == "cuda"
        return map_tensors(
            inputs, lambda tensor: tensor.to(self.device, non_blocking=on_cuda, copy=copy)
        )

    def micro_tokens(self, bytes_per_token: int, trained: int, frozen_bytes: int) -> int:
        """Return a micro-batch size that should fit in memory, in tokens, as a power of two.

        `bytes_per_token` is the activation memory of one token. `trained` counts the parameters
        that this process trains, and `frozen_bytes` is the size of the others that it holds.
        """
        if self.device.type == "cuda":
            # A trained parameter has a weight, a gradient, two moments and a half-precision copy.
            # A frozen one has only its weight.
            free_bytes = int(self.total_bytes() - 18 * trained - frozen_bytes) // 2
            limit = 2**16
        else:
            free_bytes = 2**29
            # More than a thousand rows for each thread only spill out of the cache, unless the
            # model is so small that the fixed cost of a pass matters more.
            is_small = bytes_per_token < 2**16
            limit = 2**11 if is_small or torch.get_num_threads() > 1 else 2**10
        tokens_that_fit = max(256, free_bytes // bytes_per_token)
        return min(limit, 1 << (tokens_that_fit.bit_length() - 1))

    def total_bytes(self) -> float:
        """Return the size of the device's memory, or infinity where that cannot be learnt."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return process_bytes()

    def peak_megabytes(self) -> float | None:
        """Return the most memory this process has used on the device, or None if unknown."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e6
        if sys.platform == "win32":
            return None
        import resource

        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e6


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which a GPU is the calling thread's current one.

    Triton's kernels, CUDA graphs, FSDP and NCCL use the current GPU, wherever their tensors are.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _check_build_suits(gpu: torch.device) -> None:
    """Raise if this build of PyTorch cannot use a GPU, although the driver lists it."""
    advice = "install a build of PyTorch for an older CUDA, or choose the device cpu"
    if not torch.cuda.is_available():
        raise InputError(
            f"PyTorch cannot start CUDA {torch.version.cuda}, most likely because the driver is "
            f"too old for it; update the driver, {advice}"
        )
    major, minor = torch.cuda.get_device_capability(gpu)
    built_for = [int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        raise InputError(
            f"{gpu} has compute capability {major}.{minor}, and this PyTorch needs at least "
            f"{min(built_for) / 10}; {advice}"
        )


def _list_devices() -> list[str]:
    """Return every device name that is valid on this machine."""
    names = ["cpu"]
    if torch.backends.mps.is_available():
        names.append("mps")
    if gpus := torch.cuda.device_count():
        names.append("cuda")
        names.extend(f"cuda:{index}" for index in range(gpus))
    return names


def set_threads(count: int) -> None:
    """Set how many threads PyTorch uses for the operations that the calling thread runs."""
    torch.get_num_threads()  # A thread's first call applies the default, which must come first.
    torch.set_num_threads(count)


def dismiss_threads() -> None:
    """End the calling thread's team of intra-op threads, which starts again when it is needed.

    GNU OpenMP gives each calling thread a team. Once they outnumber the cores, even idle, all stop
    spinning between operators, which halves the speed of a search.
    """
    for pause in _openmp_pauses():
        pause(_OMP_PAUSE_SOFT)


@cache
def _openmp_pauses() -> list[Callable[[int], int]]:
    """Return the function that ends a team, for each copy of GNU OpenMP that has it."""
    copies = ThreadpoolController().select(prefix="libgomp").lib_controllers
    found = (getattr(copy.dynlib, "omp_pause_resource_all", None) for copy in copies)
    return list(filter(None, found))


@contextmanager
def keeping_threads() -> Iterator[None]:
    """Restore PyTorch's thread count after this context.

    A library that shares OpenMP with PyTorch may change that count, as CTranslate2 does.
    """
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error, or one that caused it, means that memory ran out."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS):
        return True
    if isinstance(error, RuntimeError) and str(error) == NO_ROOM_FOR_KERNEL:
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def tensors_in(item: object) -> list[torch.Tensor]:
    """Return all the tensors in any nest of tuples, lists and dictionaries."""
    if isinstance(item, dict | tuple | list):
        children = item.values() if isinstance(item, dict) else item
        return [tensor for child in children for tensor in tensors_in(child)]
    return [item] if isinstance(item, torch.Tensor) else []


def map_tensors(item: T, function: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """Copy a nest of tuples, lists and dictionaries, with `function` applied to each tensor."""
    result: Any = item
    if isinstance(item, torch.Tensor):
        result = function(item)
    elif isinstance(item, dict):
        result = {key: map_tensors(value, function) for key, value in item.items()}
    elif isinstance(item, tuple | list):
        children = [map_tensors(child, function) for child in item]
        is_named_tuple = hasattr(item, "_fields")
        result = type(item)(*children) if is_named_tuple else type(item)(children)
    return result
