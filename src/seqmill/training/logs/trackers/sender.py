"""The process that sends one run to one tracker: `python -m ... TRACKER FOLDER METRICS`.

Its stdin brings an `Ending`, or closes without one if the run is killed. Each line of its stdout is
a JSON object, which may have the tracked run's `place` or an `error`, and else shows progress.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from seqmill.training.logs.trackers.files import (
    PATIENCE_SECONDS,
    Ending,
    Receipt,
    Step,
    TrackedRun,
    TrackerFolder,
    write,
)
from seqmill.training.logs.trackers.steps import StepReader
from seqmill.training.logs.trackers.to_mlflow import MlflowTracker
from seqmill.training.logs.trackers.to_wandb import WandbTracker
from seqmill.utils.locks import locked_in_turn

_POLL_SECONDS = 1.0
_SECRET_NAME = re.compile("KEY|TOKEN|PASSWORD|SECRET")
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/\s]*@")


class Tracker(Protocol):
    """An open run in a tracker."""

    place: str  # This tells the user where to find it.

    def log(self, steps: list[Step]) -> None:
        """Send those of these steps that the tracker does not have."""

    def close(self, ending: Ending) -> Receipt:
        """Record how the run ended, wait until all is stored, and return what the tracker holds."""


TRACKERS: dict[str, Callable[[TrackedRun, Path, Receipt], Tracker]] = {
    "wandb": WandbTracker,
    "mlflow": MlflowTracker,
}


def send(
    name: str,
    folder: TrackerFolder,
    metrics: Path,
    ending: Future[Ending | None],
    tell: Callable[..., None],
) -> None:
    """Send a run to a tracker until its `ending` has come, which is None if the run was killed."""

    def was_killed() -> bool:
        """Return whether the run is gone, so that its files may be another command's by now."""
        return ending.done() and ending.result() is None

    run = TrackedRun.model_validate_json(folder.run.read_bytes())
    with ExitStack() as stack:
        # The sender of a run that was killed may still be closing its session.
        stack.enter_context(locked_in_turn(folder.path / f".{name}-lock"))
        if was_killed():
            return
        reader = StepReader(stack.enter_context(metrics.open("rb")), folder)
        tracker = TRACKERS[name](run, folder.path, folder.receipt(name, run))
        tell(place=tracker.place)
        while True:
            had_ended = ending.done()
            steps = reader.read()
            if was_killed() or (had_ended and steps is None):
                break
            if steps is None:
                wait([ending], _POLL_SECONDS)
            else:
                tracker.log(steps)
                tell()
        end = ending.result() or Ending(outcome="failed", owes_validation=True)
        if reader.last and not end.owes_validation:
            tracker.log([reader.last])
        receipt = tracker.close(end)
        write(folder.receipt_file(name), receipt.model_copy(update={"outcome": end.outcome}))


def without_secrets(text: str) -> str:
    """Return a library's message without a URL's password, or any key from the environment."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) > 5:
            text = text.replace(value, "***")
    return _CREDENTIALS_IN_URL.sub("***@", text)


def _await_ending(ending: Future[Ending | None]) -> None:
    """Read the run's message, and once the run is gone give this process only so long to close."""
    # Python's own stdin has a lock, which a waiting thread would still hold at the exit.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        line = stdin.readline()
        ending.set_result(Ending.model_validate_json(line) if line.endswith(b"\n") else None)
        stdin.read()
    time.sleep(PATIENCE_SECONDS / 2)  # The next command's sender waits for this one.
    os._exit(1)


def main() -> None:
    """Send the run that the arguments name, and report any error as one line."""
    for signal_name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, signal_name):  # A scheduler signals all, and then the run tells this.
            signal.signal(getattr(signal, signal_name), lambda *_: None)
    replies = os.dup(1)
    os.dup2(2, 1)  # What the libraries print goes where stderr does.

    def tell(**fields: str) -> None:
        """Write one line to the run, if it is still there."""
        with suppress(OSError):
            os.write(replies, json.dumps(fields).encode() + b"\n")

    ending: Future[Ending | None] = Future()
    threading.Thread(target=_await_ending, args=[ending], daemon=True).start()
    name, folder, metrics = sys.argv[1:]
    try:
        send(name, TrackerFolder(Path(folder)), Path(metrics), ending, tell)
    except Exception as error:
        tell(error=without_secrets(" ".join(str(error).split()) or type(error).__name__))
        os._exit(1)  # A library's exit handlers could hang, or end the session as if it were whole.


if __name__ == "__main__":
    main()
