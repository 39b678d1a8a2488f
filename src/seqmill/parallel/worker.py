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
from seqmill.utils.files import atomic_write, read_json, write_json
from seqmill.utils.messages import log

_PR_SET_PDEATHSIG = 1


def main(folder: Path, rank: int) -> int:
    payload = read_json(folder / "order.json")
    _die_with(payload["launcher"])
    sys.path[:] = payload["path"]
    log.setLevel(payload["log_level"])
    from seqmill.parallel.cluster import RankInfo  # Only now, since torch takes seconds to import.

    module, _, name = payload["function"].partition(":")
    function = getattr(importlib.import_module(module), name)
    rank_info = RankInfo(rank, payload["size"], rank, payload["size"], file=str(folder / "store"))
    report: dict[str, Any]
    try:
        report = {"result": function(payload["payload"], rank_info), "leads": rank == 0}
    except (InputError, TrainingError, OSError) as error:
        kinds = (GroupError, InputError, TrainingError, OSError)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        report = {"error": kind.__name__, "message": str(error)}
    with atomic_write(folder / f"report-{rank}.json") as tmp_path:
        write_json(tmp_path, report)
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
