"""Training a sweep's runs, each in a process of its own so that no failure reaches the others.

They are `parallel.worker`s, which die with their parent even if that is killed outright.
"""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import torch

from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.launch import describe_exit, describe_job
from seqmill.parallel.stopping import StopRequest
from seqmill.reporting.sweep_folder import SweepFolder
from seqmill.tools.sweep.planning import Job
from seqmill.tools.sweep.sharing import Sharing
from seqmill.training.run import train
from seqmill.training.setup.request import users_settings
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.files import read_json, write_json
from seqmill.utils.hardware import keeping_threads
from seqmill.utils.temporaries import temporary_path

_POLL_SECONDS = 0.05
_REAP_SECONDS = 30  # A killed process that is stuck in a driver is abandoned after this long.


class Watcher(Protocol):
    """What is told how a sweep's jobs fare."""

    def on_start(self, job: Job) -> None:
        """Take note that a job starts."""

    def on_wait(self) -> None:
        """Take note that some time has passed, with jobs under way."""

    def on_end(self, job: Job, failure: str | None, output: str) -> None:
        """Take note that a job has ended, with the reason if it failed and what it printed."""


def can_start_processes(jobs: Sequence[Job]) -> bool:
    """Return whether other processes could find these jobs' code, and be asked to save."""
    values = (value for job in jobs for value in job.request.given.values())
    is_importable = not any(str(value).startswith("__main__:") for value in values)
    return is_importable and sys.platform != "win32"


def run_here(jobs: Sequence[Job], sharing: Sharing, watcher: Watcher) -> None:
    """Train each job in turn in this process, where `train` itself answers any signal."""
    for job in jobs:
        watcher.on_start(job)
        with keeping_threads():
            failure = train_run(_payload(job, sharing))
        watcher.on_end(job, failure, "")


def run_in_processes(
    jobs: Sequence[Job], sharing: Sharing, folder: SweepFolder, watcher: Watcher
) -> int:
    """Train the jobs, several at once. Return the number of any signal that stopped them, or 0.

    On a signal, those under way save and stop, and no other starts. A second Ctrl-C kills them.
    """
    waiting = deque(jobs)
    running: list[_Process] = []
    was_passed_on = False
    with StopRequest(ProcessGroup()) as stop, ExitStack() as cleanup:
        while running or (waiting and not stop.signal):
            if waiting and len(running) < sharing.at_once and not stop.signal:
                job = waiting.popleft()
                gpus = sharing.choose_gpus(job, (gpu for each in running for gpu in each.gpus))
                watcher.on_start(job)
                running.append(_Process(job, sharing, gpus, folder))
                cleanup.callback(running[-1].close)
                continue
            time.sleep(_POLL_SECONDS)
            if stop.signal and not was_passed_on:
                was_passed_on = True
                for process in running:
                    process.ask_to_stop()
            watcher.on_wait()
            for process in [each for each in running if each.has_ended()]:
                running.remove(process)
                watcher.on_end(process.job, process.failure(stop.signal), process.output())
                process.close()
    return stop.signal


def train_run(payload: dict[str, Any], _rank_info: object = None) -> str | None:
    """Train the run with the payload's `settings` on its `threads`, and return why it failed."""
    torch.set_num_threads(payload["threads"])
    try:
        train(payload["settings"])
    except (InputError, TrainingError, OSError) as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None


def _payload(job: Job, sharing: Sharing) -> dict[str, Any]:
    """Return the argument of `train_run` for a job, which is plain JSON."""
    return {"settings": users_settings(job.request), "threads": sharing.threads}


class _Process:
    """The process of one job, whose messages are added to the run's file in the sweep's `logs`."""

    def __init__(self, job: Job, sharing: Sharing, gpus: list[str], folder: SweepFolder) -> None:
        self.job = job
        self.gpus = gpus
        self._log = folder.logs / f"{job.name}.log"
        folder.logs.mkdir(exist_ok=True)
        with ExitStack() as stack, self._log.open("ab") as log_file:
            self._log_start = log_file.tell()
            self._exchange = stack.enter_context(temporary_path(folder.path))
            self._exchange.mkdir()
            description = describe_job(train_run, _payload(job, sharing), 1)
            write_json(self._exchange / "job.json", description)
            # With a session of its own, Ctrl-C at the terminal reaches the sweep alone.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "seqmill.parallel.worker", str(self._exchange), "0"],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=sharing.environment(gpus),
                start_new_session=True,
            )
            self._temporaries = stack.pop_all()

    def has_ended(self) -> bool:
        """Return whether the process has exited."""
        return self._popen.poll() is not None

    def ask_to_stop(self) -> None:
        """Ask the run to save and stop."""
        self._popen.terminate()

    def failure(self, stop_signal: int) -> str | None:
        """Return why the ended run failed, or None. A signal that stops the sweep is no failure."""
        with suppress(InputError):
            reason: str | None = read_json(self._exchange / "report-0.json").get("result")
            return reason
        status = self._popen.returncode
        if stop_signal and -status in (stop_signal, signal.SIGTERM):
            return None
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"its process {describe_exit(status)}{hint}"

    def output(self) -> str:
        """Return what the process has printed."""
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")
        return ""

    def close(self) -> None:
        """Kill the process if it is still running, and delete the files that it was sent."""
        if not self.has_ended():
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)  # Its own children go with it.
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(_REAP_SECONDS)
        self._temporaries.close()
