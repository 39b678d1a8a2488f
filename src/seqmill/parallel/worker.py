"""The program of each process that `launch` starts.

It is run as `python -m seqmill.parallel.worker FOLDER RANK`. It reads `job.json` in the folder, and
writes its result or its error to `report-RANK.json` there.
"""

import atexit
import ctypes
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from seqmill.parallel.ranks import RankInfo
from seqmill.utils.errors import GroupError, InputError, LostPeerError, TrainingError
from seqmill.utils.files import atomic_write, read_json, write_json
from seqmill.utils.memory import claim_process
from seqmill.utils.messages import log

_PR_SET_PDEATHSIG = 1  # This option of Linux's prctl asks for a signal when the parent dies.
# These errors go to the launcher without a traceback. A subclass comes before its base.
_REPORTED_ERRORS = (LostPeerError, GroupError, InputError, TrainingError, OSError)


def main(folder: Path, rank: int) -> int:
    """Run the job in `folder` as this rank, write a report, and return the exit status."""
    job = read_json(folder / "job.json")
    _exit_with_launcher(job["launcher_pid"])
    # The launcher asks for a stop with SIGTERM, which may have been inherited as ignored.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.path[:] = job["sys_path"]
    log.setLevel(job["log_level"])
    claim_process()
    # An outer launcher or container may have left its own number here, and libraries read it.
    os.environ["LOCAL_RANK"] = str(rank)
    module_name, _, function_name = job["function"].partition(":")
    function = getattr(importlib.import_module(module_name), function_name)
    world_size = job["world_size"]
    rank_info = RankInfo(rank, world_size, rank, world_size, file=str(folder / "store"))
    report: dict[str, Any]
    try:
        report = {"result": function(job["payload"], rank_info)}
    except _REPORTED_ERRORS as error:
        error_type = next(kind for kind in _REPORTED_ERRORS if isinstance(error, kind))
        report = {"error": error_type.__name__, "message": str(error)}
    with atomic_write(folder / f"report-{rank}.json") as tmp_path:
        write_json(tmp_path, report | {"rank": rank})
    return 1 if "error" in report else 0


def _exit_with_launcher(launcher_pid: int) -> None:
    """See that this process does not outlive the launcher, even one that is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    # Polling covers other systems, and a launcher that is gone already.
    def watch() -> None:
        """Wait until the launcher is no longer this process's parent, and then exit."""
        while os.getppid() == launcher_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="seqmill-launcher-watch", daemon=True).start()


def _exit_without_teardown(status: int) -> None:
    """Exit at once, since Python's teardown is slow, and aborts if it meets a thread of gloo's."""
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    exit_status = 1  # This stands if `main` raises.
    # Being registered first, this runs after every other exit handler.
    atexit.register(lambda: _exit_without_teardown(exit_status))
    exit_status = main(Path(sys.argv[1]), int(sys.argv[2]))
