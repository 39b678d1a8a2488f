"""Starting, hearing and ending the process that sends a run to one tracker."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from seqmill.training.logs.trackers.files import PATIENCE_SECONDS, Ending
from seqmill.utils.messages import log

_FIRST_RETRY_SECONDS = 30.0  # Each further try waits twice as long.
_LONGEST_RETRY_SECONDS = 1800.0


class SenderProcess:
    """One tracker's process. Only `wait` ever waits for it."""

    _process: subprocess.Popen[bytes]

    def __init__(self, tracker: str, folder: Path, metrics: Path) -> None:
        """Start the process, on `OUT/trackers` and `OUT/metrics.jsonl`."""
        self._tracker = tracker
        self._arguments = [tracker, str(folder.absolute()), str(metrics.absolute())]
        self._said: set[str] = set()
        self._error = ""
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._start()

    def restart_if_due(self) -> None:
        """Start the process again if it has failed, at ever longer intervals."""
        if self._process.poll() is None:
            return
        if time.monotonic() > self._heard_at + self._retry_seconds:
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
            self.kill()
            self._start()

    def end(self, ending: Ending) -> None:
        """Say that the run is over. A process that has failed gets one more try."""
        if self._process.poll() is not None:
            self.kill()
            self._start()
        self._heard_at = time.monotonic()
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(ending.model_dump_json().encode() + b"\n")

    def wait(self, deadline: float) -> None:
        """Wait for the process while it makes progress, until a time of `time.monotonic`."""
        while self._process.poll() is None:
            seconds = min(deadline, self._heard_at + PATIENCE_SECONDS) - time.monotonic()
            if seconds <= 0:
                self._error = "it took too long"
                break
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        else:
            self._listener.join(1)
        if self._process.poll() != 0:
            reason = self._error or f"its process ended with {self._process.returncode}"
            log.warning(
                f"{self._tracker} does not have all of the run, and the same command sends the "
                f"rest: {reason}"
            )

    def kill(self) -> None:
        """End the process at once, if it has not ended."""
        self._process.kill()
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _start(self) -> None:
        """Start the process in a session of its own, where Ctrl-C does not reach it."""
        self._heard_at = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.sender", *self._arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        replies = self._process.stdout
        self._listener = threading.Thread(target=self._listen, args=[replies], daemon=True)
        self._listener.start()

    def _listen(self, replies: IO[bytes]) -> None:
        """Pass on where the tracked run is and the first error, each only once."""
        with replies:
            for line in replies:
                self._heard_at = time.monotonic()
                reply = json.loads(line) if line.startswith(b"{") else {}
                self._error = reply.get("error", "")
                if "place" in reply.keys() - self._said:
                    log.info(f"Tracked by {self._tracker}: {reply['place']}")
                if "error" in reply.keys() - self._said:
                    log.warning(f"{self._tracker} failed, and the run goes on: {self._error}")
                self._said |= reply.keys()
