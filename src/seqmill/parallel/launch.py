"""Running a function in several local processes, and again if one of them dies.

The workers are plain subprocesses. torchrun's agent is not used, since it listens on every
interface and allows a signalled worker only 30 seconds to save.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.stopping import StopRequest
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.files import read_json, scratch_folder, write_json
from seqmill.utils.messages import counted, log
from seqmill.utils.notebook import in_notebook

# A restart would not cure these errors, so they are raised again in the launcher.
_FINAL_ERRORS = {"InputError": InputError, "TrainingError": TrainingError, "OSError": OSError}
_GRACE_SECONDS = 2  # After one worker fails, the others have this long to report why.
_POLL_SECONDS = 0.02
_REAP_SECONDS = 30  # A killed worker that is stuck in a driver is abandoned after this long.

_Worker = subprocess.Popen[bytes]
_Report = dict[str, Any]  # `parallel.worker` writes one as it ends, with a result or an error.


def launch(
    function: Callable[..., Any],
    payload: Any,
    processes: int,
    restarts: int = 0,
    progress: Callable[[], object] = lambda: None,
    poll: Callable[[], None] = lambda: None,
) -> Any:
    """Call `function(payload, rank_info)` in new processes, and return the main process's result.

    The payload and the result travel as JSON. If a worker dies, all are restarted, up to `restarts`
    times in a row with no change in the value of `progress()`. A signal that asks to stop is passed
    to the workers, and then raised here. `poll` is called many times a second while they run.
    """
    job = describe_job(function, payload, processes)
    stop = StopRequest(ProcessGroup())
    failures = 0
    last_progress = progress()
    while True:
        reports, failed = _run_workers(job, processes, stop, poll)
        for report in reports:
            if report.get("error") in _FINAL_ERRORS:
                raise _FINAL_ERRORS[report["error"]](report["message"])
        if stop.signal:
            signal.raise_signal(stop.signal)
        for report in reports:
            if report["rank"] == 0 and "result" in report:
                return report["result"]

        cause = _choose_cause(reports, failed)
        current_progress = progress()
        failures = failures + 1 if current_progress == last_progress else 1
        last_progress = current_progress
        if stop.signal or failures > restarts:
            raise TrainingError(f"{cause}; giving up after {counted(failures - 1, 'restart')}")
        log.warning("%s; restarting from the last checkpoint", cause)


def describe_job(function: Callable[..., Any], payload: Any, processes: int) -> dict[str, Any]:
    """Return the content of the `job.json` that tells this process's workers what to call."""
    return {
        "function": f"{function.__module__}:{function.__name__}",
        "payload": payload,
        "world_size": processes,
        "launcher_pid": os.getpid(),
        "sys_path": sys.path,
        "log_level": log.level,
    }


def _run_workers(
    job: dict[str, Any], processes: int, stop: StopRequest, poll: Callable[[], None]
) -> tuple[list[_Report], dict[int, int]]:
    """Run the job once. Return the reports, oldest first, and the failed ranks' exit statuses."""
    with scratch_folder() as folder:
        write_json(folder / "job.json", job)
        with (
            stop,
            _workers_stderr(folder) as (stderr, echo),
            _running_workers(folder, processes, stderr) as workers,
        ):
            failed = _wait_for_workers(workers, stop, [echo, poll])
        files = sorted(folder.glob("report-*.json"), key=lambda file: file.stat().st_mtime_ns)
        return [read_json(file) for file in files], failed


@contextmanager
def _workers_stderr(folder: Path) -> Iterator[tuple[IO[bytes] | None, Callable[[], None]]]:
    """Yield the workers' stderr, or None for this process's, and a function that shows its news.

    A notebook's cell shows `sys.stderr`, which is not the stream that a subprocess inherits.
    """
    if not in_notebook():
        yield None, lambda: None
        return
    path = folder / "stderr"
    with path.open("ab") as stderr, path.open(encoding="utf-8", errors="replace") as reader:

        def echo() -> None:
            """Print what the workers have written since the last call."""
            if text := reader.read():
                print(text, end="", file=sys.stderr, flush=True)

        yield stderr, echo


@contextmanager
def _running_workers(
    folder: Path, processes: int, stderr: IO[bytes] | None
) -> Iterator[list[_Worker]]:
    """Start a worker for each rank, and on leaving kill those that are still running.

    Each has a session of its own, so that Ctrl-C at the terminal reaches the launcher alone.
    """
    if sys.platform == "win32":  # It has no signal by which a worker could be asked to save.
        raise InputError(
            f"parallel.processes={processes}: seqmill runs only one process on Windows; "
            "leave that key out, or use WSL"
        )
    workers: list[_Worker] = []
    try:
        for rank in range(processes):
            command = [sys.executable, "-P", "-m", "seqmill.parallel.worker", str(folder)]
            command.append(str(rank))
            workers.append(subprocess.Popen(command, stderr=stderr, start_new_session=True))
        yield workers
    finally:
        for worker in workers:
            if worker.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)  # Its own children go with it.
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_REAP_SECONDS)


def _wait_for_workers(
    workers: list[_Worker], stop: StopRequest, chores: list[Callable[[], None]]
) -> dict[int, int]:
    """Wait until all have ended, or one has failed and the others have had a moment to say why.

    A signal to the launcher is passed on as SIGTERM, and the `chores` are done at every turn.
    Return the exit status of each rank that failed.
    """
    failed: dict[int, int] = {}
    deadline = math.inf
    signal_passed_on = False
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        statuses = [worker.poll() for worker in workers]
        for chore in chores:
            chore()
        failed = {rank: status for rank, status in enumerate(statuses) if status}
        if failed:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if None not in statuses:
            break
        if stop.signal and not signal_passed_on:
            signal_passed_on = True
            for worker in workers:
                worker.terminate()
    return failed


def describe_exit(status: int) -> str:
    """Describe a subprocess's exit status, which is negative if a signal ended it."""
    if status > 0:
        return f"ended with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def _choose_cause(reports: list[_Report], failed: dict[int, int]) -> str:
    """Return the best explanation of a failed attempt, whichever worker's end was seen first.

    A worker that was killed or crashed leaves no report, and the others' errors follow from its
    end. Otherwise the oldest error is the cause, but a lost contact comes last.
    """
    errors = [report for report in reports if "error" in report]
    if unreported := sorted(failed.keys() - {report["rank"] for report in errors}):
        rank = min(unreported, key=failed.__getitem__)  # The status of a signal is negative.
        return f"process {rank} {describe_exit(failed[rank])}"
    if not errors:
        return "the processes ended without a result"
    return str(min(errors, key=lambda report: report["error"] == "LostPeerError")["message"])
