"""Locks between processes, which a process that dies does not keep.

The system's own lock is used where the file system has one. Lustre without `-o flock` and some
network drives have none. There the lock is a lease: a file that its holder keeps touching, and that
another process may take over once it has lain untouched for a while.
"""

import errno
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from seqmill.utils.messages import log

_NO_SYSTEM_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_LEASE_SECONDS = 60.0  # Every process must agree on this, in whatever release.
_HEARTBEAT_SECONDS = 2.0
_WAIT_SECONDS = 0.2  # Another process's `is_locked` holds the lock for a moment.


class LockedError(Exception):
    """The error that says that a living process holds a lock."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock of this name, or raise a `LockedError`. Its files' names begin with that name.

    A lease that was left on another machine is waited for, until it is renewed or has run out.
    """
    try:
        lock = _take_system_lock(path, _WAIT_SECONDS) or _take_lease(_lease_of(path))
    except Timeout:
        raise LockedError(path) from None
    with lock:
        yield


@contextmanager
def locked_in_turn(path: Path) -> Iterator[None]:
    """Hold the lock of this name, after waiting for as long as another process holds it."""
    with ExitStack() as stack:
        while True:
            with suppress(LockedError):
                stack.enter_context(locked(path))
                break
        yield


def is_locked(path: Path) -> bool:
    """Return at once whether a process holds this lock and seems to be alive."""
    try:
        if lock := _take_system_lock(path, 0):
            with lock:
                return False
        return _is_leased(_lease_of(path))
    except OSError:  # The lock is held, or else this user may not try it.
        return True


def _take_system_lock(path: Path, seconds: float) -> AbstractContextManager[object] | None:
    """Take the system's lock within `seconds`, or return None if the file system has none."""
    try:
        return FileLock(path, fallback_to_soft=False).acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_SYSTEM_LOCKS:
            raise
        return None


def _lease_of(path: Path) -> SoftFileLease:
    """Return the lease that stands in for a system lock, without taking it."""
    return SoftFileLease(
        f"{path}.lease", lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS
    )


def _take_lease(lease: SoftFileLease) -> AbstractContextManager[object]:
    """Take a lease that is free or runs out, and raise a `Timeout` as soon as it is renewed."""
    try:
        return lease.acquire(timeout=_WAIT_SECONDS)
    except Timeout:
        renewed = _renewed_at(lease)
    log.info("Waiting up to %g seconds to see if %s is still held", _LEASE_SECONDS, lease.lock_file)
    return lease.acquire(
        timeout=2 * _LEASE_SECONDS, cancel_check=lambda: _renewed_at(lease) not in (renewed, None)
    )


def _is_leased(lease: SoftFileLease) -> bool:
    """Return whether a lease is held and was lately renewed, going by this machine's clock."""
    try:
        with lease.acquire(timeout=0):
            return False
    except Timeout:
        return time.time() - (_renewed_at(lease) or 0) < _LEASE_SECONDS


def _renewed_at(lease: SoftFileLease) -> float | None:
    """Return when a lease was last renewed, in seconds since 1970, or None if nobody has it."""
    try:
        return Path(lease.lock_file).stat().st_mtime
    except FileNotFoundError:
        return None
