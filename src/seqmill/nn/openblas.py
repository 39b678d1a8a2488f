"""Matrix products by the OpenBLAS inside NumPy, on the calling thread alone."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController
from torch import Tensor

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


def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias` for fp32 matrices on the CPU."""
    out = left.new_empty(len(left), right.shape[1])
    result = out.numpy()
    with np.errstate(all="ignore"):  # As in PyTorch, a result may be infinite without a warning.
        np.matmul(_as_blas_array(left), _as_blas_array(right), out=result)
        if bias is not None:
            result += bias.detach().numpy()
    return out


def _as_blas_array(matrix: Tensor) -> np.ndarray:
    """Return a matrix as a dense array in either order, since NumPy is very slow with any other."""
    array = matrix.detach().numpy()
    return array if array.flags.f_contiguous else np.ascontiguousarray(array)
