"""The run's figures on disk: `metrics.jsonl` and TensorBoard events."""

import json
import math
import os
from typing import Any

from seqmill.training.run_folder import RunFolder
from seqmill.training.state import State

Row = dict[str, Any]


class Records:
    """Opens the logs as they were at `state`, dropping rows that will be written again."""

    def __init__(self, run: RunFolder, state: State, tensorboard: bool) -> None:
        self._file = run.metrics.open("ab", buffering=0)
        self._file.truncate(min(state.metrics_bytes, run.metrics.stat().st_size))
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # Slow to import.

            self._board = SummaryWriter(run.tensorboard, purge_step=state.step + 1)

    def write(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        self._file.write(json.dumps(row).encode() + b"\n")
        if self._board is not None:
            for name, value in row.items():
                if name not in ("split", "step") and value is not None:
                    self._board.add_scalar(f"{row['split']}/{name}", value, row["step"])

    def sync(self) -> int:
        """Make the rows durable, and give the size of `metrics.jsonl`."""
        os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()
