"""The message and the exit status with which an error ends a command."""

import errno
from typing import NamedTuple

from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.files import is_full_disk


class Failure(NamedTuple):
    """What the user is told of an error, and the command's exit status."""

    message: str
    status: int


def explain_failure(error: Exception) -> Failure | None:
    """Return how an error ends a command, or None if it is a bug and needs its traceback."""
    if isinstance(error, InputError):
        return Failure(str(error), 2)
    if isinstance(error, TrainingError):
        return Failure(str(error), 1)
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if error.filename and is_full_disk(error):
            message = f"cannot write {message}"
        return Failure(message, 2 if error.errno == errno.ENAMETOOLONG else 1)
    from seqmill.utils.hardware import is_out_of_memory  # It imports torch, which takes seconds.

    if is_out_of_memory(error):
        return Failure("memory ran out; use a smaller batch, beam, length or model", 1)
    return None
