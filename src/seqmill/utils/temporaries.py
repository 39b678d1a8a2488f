"""Temporary files beside their destination, which even a killed process does not leave for good.

Each lies in a hidden folder of its own with a lock, which its process loses however it ends.
So the next process to write in the same place can tell what has been abandoned.
"""

import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seqmill.utils.locks import is_locked, locked

_PREFIX = ".partial-"
_LOCK = "lock"
_CONTENT = "content"
# Some network file systems do not show one machine the locks of another, so another machine's
# temporary files count as abandoned only at this age.
_SECONDS_UNTIL_STALE = 24 * 60 * 60


@contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """Yield an unused path on a folder's file system, and delete whatever is there afterwards."""
    _remove_abandoned(folder)
    holder = folder / f"{_prefix_of_this_machine()}{uuid.uuid4().hex[:12]}"
    try:
        holder.mkdir()
        with locked(holder / _LOCK):
            yield holder / _CONTENT
    finally:
        remove(holder)


def remove_temporaries(folder: Path) -> None:
    """Delete all the temporary files in a folder that no other process is using."""
    for holder in folder.glob(f"{_PREFIX}*"):
        remove(holder)


def is_temporary(path: Path) -> bool:
    """Return whether an entry of a folder was made by `temporary_path`."""
    return path.name.startswith(_PREFIX)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Delete the temporary files in a folder whose processes have died."""
    for holder in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_stale = time.time() - holder.stat().st_mtime > _SECONDS_UNTIL_STALE
            is_local = holder.name.startswith(_prefix_of_this_machine())
            # Until there is content, its process may be just about to take the lock.
            may_be_abandoned = is_stale or (is_local and (holder / _CONTENT).exists())
            if may_be_abandoned and not is_locked(holder / _LOCK):
                remove(holder)


def _prefix_of_this_machine() -> str:
    """Return how the names of this machine's temporary files begin."""
    return f"{_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"
