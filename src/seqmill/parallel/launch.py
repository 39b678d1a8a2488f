"""Running a function in several local processes, and again if one of them dies.

torch's elastic layer starts and ends the workers. The policy is ours, since its agent listens on
every interface and allows a signalled worker only 30 seconds to save.
"""

import logging
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SubprocessContext,
    start_processes,
)

from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.stopping import Stop
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.files import read_json, write_json
from seqmill.utils.messages import counted, log

_FINAL_ERRORS = {"InputError": InputError, "TrainingError": TrainingError, "OSError": OSError}
_GRACE_SECONDS = 2


def launch(
    function: Callable[..., Any],
    payload: Any,
    processes: int,
    restarts: int = 0,
    progress: Callable[[], object] = lambda: None,
) -> Any:
    """Call `function(payload, seat)` in each of some new processes, and give the leader's result.

    Payload and result are JSON. The group is restarted up to `restarts` times in a row with no
    change in `progress()`. A signal is passed to the workers, and then raised here.
    """
    payload = {
        "function": f"{function.__module__}:{function.__name__}",
        "payload": payload,
        "size": processes,
        "launcher": os.getpid(),
        "path": sys.path,
        "log_level": log.level,
    }
    failures, mark, stop = 0, progress(), Stop(ProcessGroup())
    while True:
        with tempfile.TemporaryDirectory(prefix="seqmill-") as folder:
            write_json(Path(folder, "order.json"), payload)
            reports, death = _attempt(Path(folder), processes, stop)
        for report in reports:
            if report.get("error") in _FINAL_ERRORS:
                raise _FINAL_ERRORS[report["error"]](report["message"])
        results = [report["result"] for report in reports if report.get("leads")]
        if stop.signal:
            signal.raise_signal(stop.signal)
        if results:
            return results[0]
        cause = next((report["message"] for report in reports if "message" in report), death)
        cause = death if "was killed" in death else cause
        failures, mark = 1 if progress() != mark else failures + 1, progress()
        if stop.signal or failures > restarts:
            raise TrainingError(f"{cause}; giving up after {counted(failures - 1, 'restart')}")
        log.warning("%s; restarting from the last checkpoint", cause)


def _attempt(folder: Path, processes: int, stop: Stop) -> tuple[list[dict[str, Any]], str]:
    """The workers' reports, oldest first, and how the first of them to fail ended."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    ranks = range(processes)
    with stop:
        with _keeping_signal_handlers():
            workers = start_processes(
                "seqmill",
                sys.executable,
                {rank: ("-P", "-m", "seqmill.parallel.worker", folder, rank) for rank in ranks},
                {rank: {} for rank in ranks},
                DefaultLogsSpecs(os.devnull),
            )
        assert isinstance(workers, SubprocessContext)
        try:
            death = _wait(workers, stop)
        finally:
            workers.close(signal.SIGKILL)
    files = sorted(folder.glob("report-*.json"), key=lambda file: file.stat().st_mtime_ns)
    return [read_json(file) for file in files], death


def _wait(workers: SubprocessContext, stop: Stop) -> str:
    """Until all have ended, or one has failed and the others have had a moment to say why."""
    children = {rank: handler.proc for rank, handler in workers.subprocess_handlers.items()}
    death, deadline, passed_on = "", math.inf, False
    while children and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank, child in list(children.items()):
            if (status := child.poll()) is not None:
                del children[rank]
            if status and not death:
                how = (
                    f"was killed by {_name(-status)}"
                    if status < 0
                    else f"ended with status {status}"
                )
                death, deadline = f"process {rank} {how}", time.monotonic() + _GRACE_SECONDS
        if stop.signal and not passed_on:
            passed_on = True
            for child in children.values():
                child.terminate()
    return death


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Starting workers replaces the handlers of these signals, and never puts them back."""
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
