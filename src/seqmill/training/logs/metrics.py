"""The run's figures on disk: `metrics.jsonl` and TensorBoard events."""

import json
import math
import os
from typing import Any

from seqmill.core.run_folder import RunFolder
from seqmill.training.state import TrainState

Row = dict[str, Any]


class NoRecords:
    """The records of every process but the leader."""

    def write(self, row: Row) -> None:
        pass

    def sync(self) -> int:
        return 0

    def close(self) -> None:
        pass


class MetricsWriter(NoRecords):
    """Opens the logs as they were at `state`, dropping rows that will be written again."""

    def __init__(self, run: RunFolder, state: TrainState, tensorboard: bool) -> None:
        self._file = run.metrics.open("ab")
        self._file.truncate(min(state.metrics_bytes, run.metrics.stat().st_size))
        self._board = None
        if tensorboard:
            from seqmill.training.logs.tensorboard import TensorBoardWriter  # Slow to import.

            self._board = TensorBoardWriter(run.tensorboard, state.step + 1)

    def write(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        if self._board is not None:
            split, step = row.pop("split"), row.pop("step")
            self._board.write(step, {f"{split}/{k}": v for k, v in row.items() if v is not None})

    def sync(self) -> int:
        """Make the rows durable, and give the size of `metrics.jsonl`."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()
