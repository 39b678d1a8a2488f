"""CUDA graphs, which record a function's kernels once and then launch them all with one call.

A recorded function takes no arguments and returns nothing. It reads and writes tensors that
outlive the graph, never reads one to the host, and has every Python value fixed as it was at
capture.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Protocol
from weakref import WeakValueDictionary

import torch

from seqmill.utils.hardware import is_out_of_memory
from seqmill.utils.messages import log

# The compute capabilities on which all of benchmarks/gpu.py has passed.
PROVEN_CAPABILITIES: frozenset[tuple[int, int]] = frozenset()
TRUST_VARIABLE = "SEQMILL_TRUST_GPU"
_SIDE_STREAMS = 16  # torch has 32 for each GPU, and gives some to NCCL.
_capture_lock = threading.Lock()  # torch allows a process one capture at a time.
_holders: WeakValueDictionary[torch.cuda.Stream, "Recorder"] = WeakValueDictionary()

Work = Callable[[], None]


def is_proven(device: torch.device) -> bool:
    """Return whether the paths that only a GPU can prove may be taken unasked on this device."""
    if device.type != "cuda":
        return False
    is_trusted = os.environ.get(TRUST_VARIABLE) == "1"
    return is_trusted or torch.cuda.get_device_capability(device) in PROVEN_CAPABILITIES


class Recorder(Protocol):
    """A means of recording graphs, which share their working memory and so must run in turn."""

    def warm_up(self, work: Work) -> None:
        """Do the work for real, so that whatever it sets up on first use exists before capture."""

    def capture(self, work: Work) -> Work:
        """Record the work without doing it, and return the function that replays it."""


class _CudaRecorder:
    """The `Recorder` of a GPU, with a memory pool and a capturing stream of its own.

    cuBLAS has a workspace for each stream, and torch frees it along with any graph that was
    captured there. Only this recorder's captures use its stream, so that workspace lies in its
    pool, which lasts as long as any graph that could write to it.
    """

    def __init__(self, device: torch.device) -> None:
        self._warm_up_stream, *self._streams = _side_streams(device)
        self._stream: torch.cuda.Stream | None = None
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Work) -> None:
        """Do the work on a side stream, as torch asks, in order with the current stream."""
        stream = self._warm_up_stream
        current = torch.cuda.current_stream(stream.device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                work()
        finally:
            current.wait_stream(stream)

    def capture(self, work: Work) -> Work:
        """Record the work as a CUDA graph. Other threads may go on pinning memory meanwhile."""
        graph = torch.cuda.CUDAGraph()
        with _capture_lock:
            stream = self._claim_stream()
            # The outer context restores the current stream, which a failed capture would not.
            with (
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"),
            ):
                work()
        return graph.replay

    def _claim_stream(self) -> torch.cuda.Stream:
        """Return the stream that this recorder holds from its first capture until it is freed."""
        if self._stream is None:
            self._stream = next((each for each in self._streams if each not in _holders), None)
            if self._stream is None:
                raise RuntimeError(f"{len(self._streams)} other models already have graphs")
            _holders[self._stream] = self
        return self._stream


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Return distinct streams of a GPU. Asking torch each time would soon give one twice."""
    return list(dict.fromkeys(torch.cuda.Stream(device) for _ in range(_SIDE_STREAMS)))


def new_recorder(device: torch.device) -> Recorder | None:
    """Return a recorder with a memory pool of its own, or None if the device has no graphs."""
    return _CudaRecorder(device) if device.type == "cuda" else None


class Graph:
    """Work that is done plainly at the first call, recorded at the second, and then replayed.

    Without a recorder it is always done plainly, as it is after a capture fails. Work that has
    collectives must be recorded by all processes or by none, so `all_agree` is asked whether every
    process gave it True.
    """

    def __init__(
        self, work: Work, recorder: Recorder | None, all_agree: Callable[[bool], bool] = bool
    ) -> None:
        self._work = work
        self._recorder = recorder
        self._all_agree = all_agree
        self._is_warm = False
        self._run: Work | None = None if recorder else work

    def __call__(self) -> None:
        """Do the work once."""
        if self._run is None:
            assert self._recorder is not None
            if not self._is_warm:
                self._is_warm = True
                self._recorder.warm_up(self._work)
                return
            self._run = self._capture(self._recorder)
        self._run()

    def release(self) -> None:
        """Free the graph now, whatever refers to this object. The work is then done plainly."""
        self._run = self._work
        self._recorder = None

    def _capture(self, recorder: Recorder) -> Work:
        """Return the function that replays the work, or the work itself if any capture fails."""
        replay = None
        reason = "it failed in another process"
        try:
            replay = recorder.capture(self._work)
        except (RuntimeError, MemoryError) as error:
            reason = "memory ran out" if is_out_of_memory(error) else str(error).partition("\n")[0]
        if self._all_agree(replay is not None) and replay is not None:
            return replay
        log.warning(f"Capturing a CUDA graph failed, so the work goes on without one: {reason}")
        return self._work
