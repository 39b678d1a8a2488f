"""Traces of some updates by `torch.profiler`, in Chrome's format."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from seqmill.parallel.group import ProcessGroup
from seqmill.utils.files import atomic_write
from seqmill.utils.lanes import inline_lanes
from seqmill.utils.messages import log


@contextmanager
def traced(path: Path, group: ProcessGroup) -> Iterator[None]:
    """Trace the enclosed code into `path`, to which each process but the main one adds its rank."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler says when it starts and stops.
    with torch.profiler.profile(record_shapes=True) as profiler, inline_lanes():
        yield
    rank_path = path if group.is_main else path.with_stem(f"{path.stem}-{group.rank}")
    try:
        with atomic_write(rank_path) as tmp_path:
            profiler.export_chrome_trace(str(tmp_path))
    except OSError as error:
        log.warning(f"{rank_path} could not be written: {error.strerror}")
    else:
        log.info(f"The trace is in {path}; ui.perfetto.dev and chrome://tracing show it")


class Tracer(ExitStack):
    """A trace from the first of `updates` to the last, or to where the run stops."""

    def __init__(self, updates: Sequence[int] | None, path: Path, group: ProcessGroup) -> None:
        super().__init__()
        self._traced_updates = range(min(updates), max(updates) + 1) if updates else range(0)
        self._path = path
        self._group = group
        self._has_begun = False

    @contextmanager
    def update(self, number: int) -> Iterator[None]:
        """Enclose update `number`, starting the trace before it or writing it after it if due."""
        if number in self._traced_updates and not self._has_begun:
            self._has_begun = True
            self.enter_context(traced(self._path, self._group))
        with torch.profiler.record_function(f"update {number}"):
            yield
        if number + 1 not in self._traced_updates:
            self.close()
