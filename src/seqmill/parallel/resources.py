"""The cores and GPUs of a run's processes, and how those of one machine divide them."""

import math
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import torch

from seqmill.utils.cgroups import cpu_quota
from seqmill.utils.errors import InputError


class Resources(NamedTuple):
    """What one process may compute on."""

    machine: str
    cores: list[int]  # The numbers of the cores that it is allowed to run on.
    gpu: str | None = None  # The UUID of its GPU, whose number may differ between processes.
    nccl_host: str | None = None  # `NCCL_HOSTID`, which makes NCCL take it for another machine.

    @classmethod
    def of_this_process(cls, device: torch.device) -> Self:
        """Return the resources of this process, which computes on `device`."""
        cores = list(range(os.cpu_count() or 1))
        if sys.platform == "linux":
            cores = sorted(os.sched_getaffinity(0))
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        return cls(socket.gethostname(), cores, gpu, os.environ.get("NCCL_HOSTID"))


def share_of_cores(rank: int, resources: Sequence[Resources]) -> int:
    """Return how many threads a rank should run, given the resources of every rank.

    Each core is divided among the processes that may run on it, so one that a launcher has bound
    to its own cores keeps them all. A container's quota is divided among the machine's processes.
    """
    own = resources[rank]
    neighbours = [other for other in resources if other.machine == own.machine]
    users = Counter(core for neighbour in neighbours for core in neighbour.cores)
    cores = sum(Fraction(1, users[core]) for core in own.cores)
    return max(1, math.floor(min(cores, cpu_quota() / len(neighbours))))


def check_gpus_differ(resources: Sequence[Resources]) -> None:
    """Raise if two of the ranks with these resources have taken the same GPU."""
    first_users: dict[tuple[str, str | None], int] = {}
    for rank, own in enumerate(resources):
        first_user = first_users.setdefault((own.nccl_host or own.machine, own.gpu), rank)
        if own.gpu is not None and first_user != rank:
            raise InputError(
                f"processes {first_user} and {rank} would both use the GPU {own.gpu} of "
                f"{own.machine}; start no more processes on a machine than it shows them GPUs, "
                "each with its own LOCAL_RANK, or use train.device=cpu"
            )
