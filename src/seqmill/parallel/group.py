"""The processes of a run. One process is a group of one, and talks to nobody."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from seqmill.utils.errors import GroupError, InputError

T = TypeVar("T")
_PULSE_SECONDS = 0.5


@dataclass(frozen=True)
class Group:
    """Every method is collective: all the members must call it, in the same order."""

    rank: int = 0
    size: int = 1
    handle: Any = None  # torch's process group.
    timeout: timedelta | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Copy one member's tensor over everyone's."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=source)
        return tensor

    def collect(self, values: Sequence[float]) -> NDArray[np.float64]:
        """`[members, values]`: everyone's numbers, so that all can reach the same decision."""
        return self._stack(torch.tensor(values, dtype=torch.float64)).numpy()

    def gather(self, content: Any) -> list[Any]:
        """Everyone's content. It travels as JSON, so that no peer is ever unpickled."""
        if self.size == 1:
            return [content]
        data = json.dumps(content).encode()
        longest = int(self.collect([len(data)]).max())
        rows = self._stack(torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in rows]

    def lead(self, work: Callable[[], T]) -> T:
        """Have the leader alone do something of any length, and give everyone its JSON result.

        The leader sends a pulse meanwhile, so only its silence can run into the timeout.
        """
        if self.size == 1:
            return work()
        result = None
        with self.jointly():
            if self.leads:
                with self._pulsing():
                    result = work()
            else:
                while self.broadcast(torch.zeros(1), 0).item():
                    pass
        return self.gather(result)[0]

    @contextmanager
    def jointly(self) -> Iterator[None]:
        """Raise any member's `InputError` on all of them."""
        try:
            yield
        except InputError as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise InputError(message if rank == 0 else f"process {rank}: {message}")

    def subgroup(self, ranks: Sequence[int]) -> "Group | None":
        """Some members of the whole group, in rising order; None for the others."""
        if len(ranks) == self.size:
            return self
        handle = dist.new_group(list(ranks), self.timeout) if len(ranks) > 1 else None
        if self.rank not in ranks:
            return None
        return Group(ranks.index(self.rank), len(ranks), handle, self.timeout)

    def _stack(self, row: Tensor) -> Tensor:
        if self.size == 1:
            return row[None]
        rows = row.new_empty(self.size, len(row))
        dist.all_gather(list(rows), row, group=self.handle)
        return rows

    @contextmanager
    def _pulsing(self) -> Iterator[None]:
        done = threading.Event()

        def pulse() -> None:
            with suppress(RuntimeError):  # The leader's next collective reports a lost peer.
                while not done.wait(_PULSE_SECONDS):
                    self.broadcast(torch.ones(1), 0)
                self.broadcast(torch.zeros(1), 0)

        thread = threading.Thread(target=pulse, name="seqmill-pulse", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextmanager
def naming_lost_peers(rank: int, timeout: timedelta) -> Iterator[None]:
    """Turn the transports' many ways of saying that a peer is gone into one."""
    try:
        yield
    except RuntimeError as error:
        signs = ("gloo/transport", "Gloo connect", "by peer", "Timed out waiting")
        if not isinstance(error, dist.DistError) and not any(x in str(error) for x in signs):
            raise
        raise GroupError(
            f"process {rank} lost contact with another, which has ended or was silent for "
            f"parallel.timeout={timeout.total_seconds():g} seconds; the same command resumes the "
            f"run ({str(error).splitlines()[0][-160:]})"
        ) from error
