"""The program of one process that `launch` starts: python -m seqmill.parallel.worker FOLDER RANK"""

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

from seqmill.utils.errors import GroupError, InputError, TrainingError
from seqmill.utils.files import read_json, staged, write_json
from seqmill.utils.messages import log

_PR_SET_PDEATHSIG = 1


def main(folder: Path, rank: int) -> int:
    order = read_json(folder / "order.json")
    _die_with(order["launcher"])
    sys.path[:] = order["path"]
    log.setLevel(order["log_level"])
    from seqmill.parallel.cluster import Seat  # Only now, since torch takes seconds to import.

    module, _, name = order["function"].partition(":")
    function = getattr(importlib.import_module(module), name)
    seat = Seat(rank, order["size"], rank, order["size"], file=str(folder / "store"))
    report: dict[str, Any]
    try:
        report = {"result": function(order["payload"], seat), "leads": rank == 0}
    except (InputError, TrainingError, OSError) as error:
        kinds = (GroupError, InputError, TrainingError, OSError)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        report = {"error": kind.__name__, "message": str(error)}
    with staged(folder / f"report-{rank}.json") as draft:
        write_json(draft, report)
    return 1 if "error" in report else 0


def _die_with(launcher: int) -> None:
    """See that this process does not outlive the launcher, even one that is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:  # For other systems, and for a launcher that is gone already.
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="seqmill-launcher-watch", daemon=True).start()


def _leave(status: int) -> None:
    """Skip Python's teardown, which is slow, and aborts if it meets a thread of gloo's."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    status = 1  # If `main` raises.
    atexit.register(lambda: _leave(status))  # It runs after all that are registered later.
    status = main(Path(sys.argv[1]), int(sys.argv[2]))
