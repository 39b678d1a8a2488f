"""The logger that writes `metrics.jsonl`."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.rows import Row, with_finite_values
from seqmill.training.state import TrainState


def drop_unfinished_line(file: IO[bytes]) -> None:
    """Cut off the last line of a file if it has no end, so that the next one is not spoilt too."""
    file.seek(0)
    file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


class MetricsLogger(RunLogger):
    """A logger that appends each row to a file, as one line of JSON."""

    def __init__(self, state: TrainState, path: Path) -> None:
        self._state = state
        self._path = path
        self._open_files = ExitStack()

    def on_start(self) -> None:
        """Open the file, and drop the rows after the checkpoint, which will be written again."""
        self._file = self._open_files.enter_context(self._path.open("a+b"))
        self._file.truncate(min(self._state.metrics_bytes, self._path.stat().st_size))
        drop_unfinished_line(self._file)

    def on_row(self, row: Row) -> None:
        """Append the row as a line of JSON, and flush the file."""
        self._file.write(json.dumps(with_finite_values(row)).encode() + b"\n")
        self._file.flush()

    def before_save(self) -> None:
        """Sync the file, and record its size in the state that the checkpoint will hold."""
        os.fsync(self._file.fileno())
        self._state.metrics_bytes = os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Close the metrics file."""
        self._open_files.close()
