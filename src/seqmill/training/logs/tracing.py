"""`torch.profiler` traces of some updates, in Chrome's format."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from seqmill.parallel.group import ProcessGroup
from seqmill.utils.files import atomic_write
from seqmill.utils.messages import log


@contextmanager
def traced(path: Path, group: ProcessGroup) -> Iterator[None]:
    """Every process but the first adds its number to the file's name."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler says when it starts and stops.
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    with atomic_write(
        path if group.is_main else path.with_stem(f"{path.stem}-{group.rank}")
    ) as tmp_path:
        profiler.export_chrome_trace(str(tmp_path))
    log.info(f"The trace is in {path}; ui.perfetto.dev and chrome://tracing show it")


class Tracer(ExitStack):
    """Traces a run from the first of `updates` to the last, or to where the run stops."""

    def __init__(self, updates: Sequence[int] | None, path: Path, group: ProcessGroup) -> None:
        super().__init__()
        self._wanted = range(min(updates), max(updates) + 1) if updates else range(0)
        self._path, self._group, self._begun = path, group, False

    @contextmanager
    def update(self, number: int) -> Iterator[None]:
        if number in self._wanted and not self._begun:
            self._begun = True
            self.enter_context(traced(self._path, self._group))
        with torch.profiler.record_function(f"update {number}"):
            yield
        if number + 1 not in self._wanted:
            self.close()
