"""What a run tells the program that called `seqmill.train`, in its own process or from another."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.rows import Row, with_finite_values
from seqmill.utils.errors import InputError
from seqmill.utils.files import scratch_folder
from seqmill.utils.notebook import LiveOutput, Output, in_notebook

OnRow = Callable[[dict[str, Any]], object]
_ROWS, _PROGRESS, _STOP = "rows", "progress", "stop"  # These are the files of a `Relay`.


class Caller:
    """The program that started a run, as the run sees it. This base class wants nothing of it."""

    wants_rows = False
    wants_progress = False  # Whether it is a notebook, which shows the progress in place.

    def take_row(self, number: int, line: str) -> None:
        """Take a line of `metrics.jsonl`, with its number there."""

    def show_progress(self, output: Output) -> None:
        """Show the run's progress instead of what was shown before."""

    def wants_stop(self) -> bool:
        """Return whether the run should save a checkpoint and stop."""
        return False


class LocalCaller(Caller):
    """The program of this very process, with the function `on_row` that it passed, if any."""

    def __init__(self, on_row: OnRow | None) -> None:
        if not (on_row is None or callable(on_row)):
            raise InputError(f"on_row should be a function, not {type(on_row).__name__}")
        self.wants_rows = on_row is not None
        self.wants_progress = in_notebook()
        self.error: BaseException | None = None  # What `on_row` has raised.
        self._on_row = on_row
        self._last_number = 0
        self._output = LiveOutput()

    def take_row(self, number: int, line: str) -> None:
        """Call `on_row`, unless it has failed, or had this row before the workers restarted."""
        if self._on_row is None or self.error is not None or number <= self._last_number:
            return
        self._last_number = number
        try:
            self._on_row(json.loads(line))
        except BaseException as error:  # Even `sys.exit` waits until the run is saved.
            self.error = error

    def show_progress(self, output: Output) -> None:
        """Show the progress in the running cell."""
        self._output.show(output)

    def wants_stop(self) -> bool:
        """Return whether `on_row` has raised an exception."""
        return self.error is not None


class RemoteCaller(Caller):
    """The program that launched this worker, which is reached through the files of a `Relay`."""

    def __init__(self, folder: str, wants_rows: bool, wants_progress: bool) -> None:
        self.wants_rows = wants_rows
        self.wants_progress = wants_progress
        self._folder = Path(folder)

    def take_row(self, number: int, line: str) -> None:
        """Append the row to those that the launcher is to read."""
        with (self._folder / _ROWS).open("ab", buffering=0) as file:
            file.write(f"{number} {line}\n".encode())

    def show_progress(self, output: Output) -> None:
        """Replace the progress that the launcher is to read."""
        partial = self._folder / f"{_PROGRESS}.partial"
        partial.write_text(json.dumps(output), "utf-8")
        os.replace(partial, self._folder / _PROGRESS)

    def wants_stop(self) -> bool:
        """Return whether the launcher has asked for a stop."""
        return (self._folder / _STOP).exists()


class Relay(NamedTuple):
    """The launcher's end of the link between its workers and its own program."""

    address: dict[str, Any] | None  # The arguments of each worker's `RemoteCaller`, if it has one.
    poll: Callable[[], None]  # This passes on whatever has come from either side.


@contextmanager
def relaying(caller: Caller) -> Iterator[Relay]:
    """Yield a relay between `caller` and some workers, and pass on what remains when they end."""
    if not (caller.wants_rows or caller.wants_progress):
        yield Relay(None, lambda: None)
        return
    with scratch_folder() as folder:
        bytes_read, shown = 0, b""

        def poll() -> None:
            """Give the caller any new rows and progress, and the workers its wish to stop."""
            nonlocal bytes_read, shown
            with suppress(FileNotFoundError):
                if (progress := (folder / _PROGRESS).read_bytes()) != shown:
                    shown = progress
                    caller.show_progress(json.loads(progress))
            with (folder / _ROWS).open("a+b") as file:
                file.seek(bytes_read)
                *lines, _unfinished = file.read().split(b"\n")
            for line in lines:
                bytes_read += len(line) + 1
                number, _, row = line.decode().partition(" ")
                caller.take_row(int(number), row)
            if caller.wants_stop():
                (folder / _STOP).touch()

        wishes = {"wants_rows": caller.wants_rows, "wants_progress": caller.wants_progress}
        try:
            yield Relay({"folder": str(folder), **wishes}, poll)
        finally:
            poll()


class CallerLogger(RunLogger):
    """A logger that gives the caller each row of `metrics.jsonl`, once that is in the file."""

    def __init__(self, caller: Caller, metrics: Path) -> None:
        self._caller = caller
        self._metrics = metrics
        self._rows = 0

    def on_start(self) -> None:
        """Count the rows of the checkpoint, to which the file has just been cut back."""
        with self._metrics.open("rb") as file:
            self._rows = sum(1 for _ in file)

    def on_row(self, row: Row) -> None:
        """Pass the row on, as the file spells it."""
        self._rows += 1
        self._caller.take_row(self._rows, json.dumps(with_finite_values(row)))
