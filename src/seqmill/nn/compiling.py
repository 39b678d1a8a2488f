"""Compiling the parts of a model with `torch.compile`, for batches of one shape.

A part is a function that takes its module as an argument, so all the blocks of a stack share one
compiled graph, and the wait does not grow with a model's depth.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

from seqmill.utils.hardware import is_out_of_memory
from seqmill.utils.messages import log

Function = TypeVar("Function", bound=Callable[..., Any])
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor", "torch._functorch", "triton")
# With `deterministic`, no choice that changes rounding is made by timing the candidates.
_OPTIONS = {"deterministic": True}


class Compiler:
    """The compiled forms of functions, for one model and one capacity.

    After a failure to compile, every function runs as it is.
    """

    def __init__(self) -> None:
        self.has_failed = False
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        _choose_cache_folder()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, compiling the function as one whole graph if need be."""
        if not self.has_failed:
            if function not in self._compiled:
                self._compiled[function] = compile_whole(_with_own_code(function))
            try:
                return self._compiled[function](*args)
            except Exception as error:
                if not self.gives_up_on(error):
                    raise
        return function(*args)

    def gives_up_on(self, error: BaseException) -> bool:
        """Return whether an error is a failure to compile, and if so warn and compile no more."""
        is_compilers = type(error).__module__.startswith(_COMPILER_PACKAGES)
        if self.has_failed or not is_compilers or is_out_of_memory(error):
            return False
        self.has_failed = True
        reason = str(error).strip().partition("\n")[0]
        log.warning(f"Compiling failed, so the run goes on without it: {reason}")
        return True


def compiled_for(function: Function, batch_part: object) -> Function:
    """Return a function compiled if this layout or context has a compiler, and else as it is."""
    compiler: Compiler | None = getattr(batch_part, "compiler", None)
    return function if compiler is None else cast(Function, partial(compiler.call, function))


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that Inductor compiles on first use, with fixed shapes and no breaks."""
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(_OPTIONS))


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a function, since torch allows only eight graphs for each piece of code."""
    code = function.__code__.replace()
    return FunctionType(code, function.__globals__, None, function.__defaults__)


def _choose_cache_folder() -> None:
    """Keep compiled code in the user's cache folder, unless they have chosen another.

    torch's own choice is a temporary folder, which a requeued job would not find. A run's folder
    will not do either: it may come from a stranger, and the cache holds code.
    """
    chosen = os.environ.get(_CACHE_VARIABLE)
    torchs_own = str(Path(tempfile.gettempdir(), "torchinductor_"))  # Importing sets it to this.
    if chosen and not chosen.startswith(torchs_own):
        return
    try:
        folder = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "seqmill/compiled"
        )
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # A container may have no home, or a read-only one.
        return
    os.environ[_CACHE_VARIABLE] = str(folder)
