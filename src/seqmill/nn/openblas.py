"""Matrix products by the OpenBLAS inside NumPy, on the calling thread alone."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

Array = NDArray[np.float32]
_ALIGNMENT = 64  # PyTorch begins each tensor at a multiple of this many bytes.
_lock = threading.Lock()
_holders = 0  # This many `one_thread` contexts are open, on any threads.
_limit = ExitStack()


@cache
def _libraries() -> ThreadpoolController:
    """Return the copies of OpenBLAS in this process that have their own threads, not PyTorch's."""
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


@cache
def is_available() -> bool:
    """Return whether NumPy multiplies with the OpenBLAS that its wheels bring."""
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    return blas.get("name") == "scipy-openblas" and len(_libraries()) > 0


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold OpenBLAS to one thread, in the whole process, until the last such context ends."""
    global _holders
    with _lock:
        if _holders == 0:
            _limit.enter_context(_libraries().limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.close()


def multiply(x: Tensor, matrix: Array, bias: Array | None) -> Tensor:
    """Return `x @ matrix + bias`. Gradients must be off.

    Each call of PyTorch, and each tensor that is freed, hands the interpreter's lock to another
    thread, and getting it back takes as long as a small product. So NumPy does all that it can.
    """
    out = _aligned_empty(x.shape[0], matrix.shape[1])
    with np.errstate(all="ignore"):  # As in PyTorch, a result may be infinite without a warning.
        np.matmul(as_array(x), matrix, out=out)
        if bias is not None:
            out += bias
    return torch.from_numpy(out)


def as_array(tensor: Tensor) -> Array:
    """Return a tensor as a dense array, since NumPy multiplies any other very slowly."""
    return np.ascontiguousarray(tensor.numpy())


def _aligned_empty(rows: int, columns: int) -> Array:
    """Return an array that is aligned as a tensor is, since MKL's rounding may depend on that."""
    size = 4 * rows * columns
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray((rows, columns), np.float32, memory, -memory.ctypes.data % _ALIGNMENT)
