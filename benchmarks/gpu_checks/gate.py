"""Opening the gate of the fast paths for a row, and failing the row if one of them falls back.

A CPU has stand-ins, so that the rows themselves can be tested. The tests' recorder replays its
graphs, and compiling stops short of Inductor, which would take minutes.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from gpu_checks.bench import Bench, SkipError, require, test_helper
from seqmill.nn import compiling
from seqmill.utils import graphs
from seqmill.utils.hardware import is_out_of_memory
from seqmill.utils.messages import log

PATHS = {
    "plain": {"train.fixed_shapes": False, "train.compile": False},
    "fixed": {"train.fixed_shapes": True, "train.compile": False},
    "compiled": {"train.fixed_shapes": True, "train.compile": True},
}
FALLBACK = "goes on without"  # Every warning of a fallback says this.


class _Watcher(logging.Handler):
    """A count of the graphs' replays, and a list of what fell back."""

    def __init__(self, is_short_of_memory: bool) -> None:
        super().__init__(logging.WARNING)
        self.replays = 0
        self.fallbacks: list[str] = []
        self._is_short_of_memory = is_short_of_memory

    def emit(self, record: logging.LogRecord) -> None:
        """Note a warning of a fallback."""
        message = record.getMessage()
        if FALLBACK in message and not (self._is_short_of_memory and "memory ran out" in message):
            self.fallbacks.append(message)

    def capture(self, capture: graphs.Work, work: graphs.Work) -> graphs.Work:
        """Call a recorder's `capture`. A failure is noted here too, as a rank may be silenced."""
        try:
            replay = capture(work)
        except Exception as error:
            if not (self._is_short_of_memory and is_out_of_memory(error)):
                self.fallbacks.append(f"capturing failed: {error!r}")
            raise

        def replay_and_count() -> None:
            self.replays += 1
            replay()

        return replay_and_count


def require_fast_paths(bench: Bench) -> None:
    """Skip the row on a card that the attention kernel does not suit."""
    if not bench.machine.has_bf16:
        raise SkipError("the fast paths need an Ampere GPU or a later one")


@contextmanager
def taking(bench: Bench, path: str, is_short_of_memory: bool = False) -> Iterator[None]:
    """Open the gate, and require that graphs are replayed, and on the `compiled` path compiled.

    On the `plain` path the gate stays shut, and no graph may be replayed.
    """
    on_cpu = bench.machine.device == "cpu"
    if path != "plain":
        require_fast_paths(bench)
    # The tests' recorder cannot see into compiled code.
    has_graphs = path != "plain" and not (on_cpu and path == "compiled")
    real_recorder = graphs.new_recorder
    watcher = _Watcher(is_short_of_memory)

    def new_recorder(device: torch.device) -> graphs.Recorder | None:
        stands_in = on_cpu and has_graphs
        recorder = test_helper("replay").CpuRecorder() if stands_in else real_recorder(device)
        if recorder is None:
            return None
        # A recorder that referred to itself would hold its stream until a garbage collection.
        capture = partial(watcher.capture, recorder.capture)
        return SimpleNamespace(warm_up=recorder.warm_up, capture=capture)

    compiled_before = compiled_graphs()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(graphs, "new_recorder", new_recorder))
        if path != "plain":
            stack.enter_context(mock.patch.dict("os.environ", {graphs.TRUST_VARIABLE: "1"}))
        if on_cpu:
            quick = partial(torch.compile, fullgraph=True, dynamic=False, backend="aot_eager")
            stack.enter_context(mock.patch.object(compiling, "compile_whole", quick))
            stack.enter_context(mock.patch.object(graphs, "is_proven", lambda _: has_graphs))
        log.addHandler(watcher)
        stack.callback(log.removeHandler, watcher)
        yield
    require(not watcher.fallbacks, f"it fell back: {'; '.join(watcher.fallbacks)}")
    require(bool(watcher.replays) == has_graphs, f"graphs were replayed {watcher.replays} times")
    compiled = compiled_graphs() - compiled_before
    require(bool(compiled) == (path == "compiled"), f"{compiled} graphs were compiled")


def compiled_graphs() -> int:
    """Return how many graphs torch has traced for compiling in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]
