"""What a process does when its communication with the others fails, or never ends."""

import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from seqmill.utils.background import running_beside
from seqmill.utils.errors import GroupError, LostPeerError, TrainingError
from seqmill.utils.hardware import is_out_of_memory
from seqmill.utils.messages import print_message

# Gloo, and NCCL from torch 2.15 on, may raise a plain RuntimeError, which only its text identifies.
_TRANSPORT = re.compile(r"gloo/transport|Gloo connect|by peer|Timed out waiting|\bNCCL\b")
_NCCL_LOST_PEER = re.compile(
    r"remote process|timed out|timeout|was aborted|connection (closed|reset|refused)", re.IGNORECASE
)
_NCCL_MISUSE = re.compile(r"invalid (usage|argument)", re.IGNORECASE)
_NCCL_CAUSE = re.compile(r"Last error:\s*(.+)", re.IGNORECASE)
_DETAIL_CHARACTERS = 300
_TICK_SECONDS = 1.0
_GRACE_TICKS = 5  # A wait that gloo can time out by itself should end with its exception.


@contextmanager
def explaining_group_errors(rank: int, timeout: timedelta) -> Iterator[None]:
    """Turn an error of gloo, NCCL or the store into a `TrainingError` that gives its cause.

    It is a `GroupError` only if new processes could fare better with the same settings.
    """
    try:
        yield
    except TrainingError:
        raise
    except RuntimeError as error:
        if not is_communication_error(error):
            raise
        raise _explain(error, rank, timeout) from error


def is_communication_error(error: BaseException) -> bool:
    """Return whether gloo, NCCL or the store raised an error, after which the group is unusable."""
    return isinstance(error, dist.DistError) or bool(_TRANSPORT.search(str(error)))


def _explain(error: RuntimeError, rank: int, timeout: timedelta) -> TrainingError:
    """Return the error to raise in place of a transport's."""
    text = str(error).partition("\nException raised from")[0]  # A C++ backtrace follows that.
    detail = text.partition("\n")[0][-_DETAIL_CHARACTERS:]
    if cause := _NCCL_CAUSE.search(text):
        detail += f": {cause[1][:_DETAIL_CHARACTERS]}"
    if is_out_of_memory(error):
        return TrainingError(
            f"process {rank} ran out of memory while communicating; lower train.micro_tokens, or "
            f"stop other programs on its device ({detail})"
        )
    if "NCCL" in text and not _NCCL_LOST_PEER.search(text):
        error_type = TrainingError if _NCCL_MISUSE.search(text) else GroupError
        return error_type(f"NCCL failed in process {rank}; NCCL_DEBUG=INFO shows more ({detail})")
    return LostPeerError(f"{_lost_contact(rank, timeout)} ({detail})")


def _lost_contact(rank: int, timeout: timedelta) -> str:
    """Return the message of a process that has waited for another in vain."""
    return (
        f"process {rank} lost contact with another, which has ended or was silent for "
        f"parallel.timeout={timeout.total_seconds():g} seconds; the same command resumes the run"
    )


@contextmanager
def exiting_if_stuck(rank: int, timeout: timedelta, exchanged: threading.Event) -> Iterator[None]:
    """Exit with status 1 if this thread stays in one call for `timeout`, with `exchanged` unset.

    A collective on a GPU returns at once. If a peer never joins it, the thread hangs later, in a
    call that waits for the GPU and that no exception can reach. torch's own watchdog does not see
    a collective in a CUDA graph. Exiting loses no more than being killed does.
    """
    watched = threading.get_ident()

    def position() -> object:
        """Return the instruction that the watched thread is at."""
        frame = sys._current_frames()[watched]
        return frame.f_code, frame.f_lasti

    def watch(done: threading.Event) -> None:
        """Count ticks without progress. A clock would run on while Slurm suspends the job."""
        patience = math.ceil(timeout.total_seconds() / _TICK_SECONDS) + _GRACE_TICKS
        idle_ticks = 0
        last_position = None
        while not done.wait(_TICK_SECONDS):
            present_position = position()
            has_moved = exchanged.is_set() or present_position != last_position
            exchanged.clear()
            last_position = present_position
            idle_ticks = 0 if has_moved else idle_ticks + 1
            if idle_ticks >= patience:
                print_message(f"error: {_lost_contact(rank, timeout)} (its GPU is still waiting)")
                os._exit(1)

    with running_beside(watch, "seqmill-watchdog"):
        yield
