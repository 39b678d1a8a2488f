"""The logger that writes TensorBoard's event files.

TensorBoard's own writer works on a thread, where a full disk would end in a traceback instead of
seqmill's error.
"""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.rows import Row, with_finite_values
from seqmill.training.state import TrainState


class TensorBoardLogger(RunLogger):
    """A logger that writes each row's figures as scalars, with tags such as `train/loss`."""

    def __init__(self, state: TrainState, folder: Path) -> None:
        self._state = state
        self._folder = folder
        self._open_files = ExitStack()

    def on_start(self) -> None:
        """Begin a new file, which makes TensorBoard forget the events after the checkpoint."""
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"events.out.tfevents.{time.time():.6f}.seqmill"
        self._writer = RecordWriter(self._open_files.enter_context(path.open("wb", buffering=0)))
        self._write_event(file_version="brain.Event:2")
        session_start = SessionLog(status=SessionLog.START)
        self._write_event(step=self._state.step + 1, session_log=session_start)

    def on_row(self, row: Row) -> None:
        """Write the row's finite figures as scalars at its step."""
        scalars = [
            Summary.Value(tag=f"{row['split']}/{name}", simple_value=value)
            for name, value in with_finite_values(row).items()
            if name not in ("split", "step") and value is not None
        ]
        self._write_event(step=row["step"], summary=Summary(value=scalars))

    def close(self) -> None:
        """Close the event file."""
        self._open_files.close()

    def _write_event(self, **fields: Any) -> None:
        """Append one `Event` message with these fields and the present time."""
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
