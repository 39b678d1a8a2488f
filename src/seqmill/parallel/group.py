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
class ProcessGroup:
    """Every method is collective: all the members must call it, in the same order."""

    rank: int = 0
    world_size: int = 1
    handle: Any = None  # torch's process group.
    timeout: timedelta | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Add up in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Copy one member's tensor over everyone's."""
        if self.world_size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=source)
        return tensor

    def all_gather_floats(self, values: Sequence[float]) -> NDArray[np.float64]:
        """`[members, values]`: everyone's numbers, so that all can reach the same decision."""
        return self._stack(torch.tensor(values, dtype=torch.float64)).numpy()

    def all_gather_json(self, content: Any) -> list[Any]:
        """Everyone's content. It travels as JSON, so that no peer is ever unpickled."""
        if self.world_size == 1:
            return [content]
        data = json.dumps(content).encode()
        longest = int(self.all_gather_floats([len(data)]).max())
        rows = self._stack(torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in rows]

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Have the leader alone do something of any length, and give everyone its JSON result.

        The leader sends a pulse meanwhile, so only its silence can run into the timeout.
        """
        if self.world_size == 1:
            return work()
        result = None
        with self.sync_errors():
            if self.is_main:
                with self._pulsing():
                    result = work()
            else:
                while self.broadcast(torch.zeros(1), 0).item():
                    pass
        return self.all_gather_json(result)[0]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raise any member's `InputError` on all of them."""
        try:
            yield
        except InputError as error:
            self.all_gather_json(str(error))
            raise
        for rank, message in enumerate(self.all_gather_json(None)):
            if message is not None:
                raise InputError(message if rank == 0 else f"process {rank}: {message}")

    def subgroup(self, ranks: Sequence[int]) -> "ProcessGroup | None":
        """Some members of the whole group, in rising order; None for the others."""
        if len(ranks) == self.world_size:
            return self
        handle = dist.new_group(list(ranks), self.timeout) if len(ranks) > 1 else None
        if self.rank not in ranks:
            return None
        return ProcessGroup(ranks.index(self.rank), len(ranks), handle, self.timeout)

    def _stack(self, row: Tensor) -> Tensor:
        if self.world_size == 1:
            return row[None]
        rows = row.new_empty(self.world_size, len(row))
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
