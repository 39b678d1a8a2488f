"""Taking over the folder that the key `out` names, for one command at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from seqmill.utils.errors import InputError
from seqmill.utils.files import is_full_disk
from seqmill.utils.locks import LockedError, locked
from seqmill.utils.ownership import owning

LOCK_FILE = ".seqmill-lock"


@contextmanager
def claiming(path: Path, check: Callable[[], None]) -> Iterator[ExitStack]:
    """Make, lock and own a folder, once `check` has accepted what is there.

    Yields a stack whose callbacks run after the lock has been released.
    """
    with ExitStack() as stack:
        try:
            check()
            path.mkdir(parents=True, exist_ok=True)
            after_unlocking = stack.enter_context(ExitStack())
            stack.enter_context(locked(path / LOCK_FILE))
            stack.enter_context(owning(path))
        except LockedError:
            raise InputError(f"out={path} is in use by another seqmill command") from None
        except OSError as error:
            if is_full_disk(error):
                raise
            raise InputError(f"out={path} cannot be written: {error.strerror}") from error
        yield after_unlocking
