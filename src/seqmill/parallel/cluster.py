"""Joining the other processes, whoever started them: torchrun, mpirun, Slurm or our launcher."""

import os
import re
import socket
import sys
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from seqmill.parallel.group import ProcessGroup, explaining_lost_peers
from seqmill.utils.errors import GroupError, InputError

_LOOPBACK = "127.0.0.1"
# Starting up is slow on a busy file system, however promptly running processes answer.
_PATIENCE = timedelta(minutes=5)


@dataclass(frozen=True)
class RankInfo:
    """One process's place among those of a run, and where they meet."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int  # Processes on this machine.
    host: str = _LOOPBACK
    port: int = 0
    served: bool = False  # The launcher serves the meeting point; otherwise process 0 does.
    file: str | None = None  # A file to meet through, instead of a port.


def find_rank_info(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """This process's seat, if an outside launcher started it as one of several."""
    env, host = environment, environment.get("MASTER_ADDR")
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        job = ""
    elif "OMPI_COMM_WORLD_SIZE" in env:
        rank, world_size = int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"])
        local = int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    elif "SLURM_STEP_NUM_TASKS" in env:  # Set by srun, and not in the batch script itself.
        rank, world_size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        tasks = _tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])
        local = int(env["SLURM_LOCALID"]), tasks[int(env["SLURM_NODEID"])]
        job = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
        host = host or _first_node(env["SLURM_STEP_NODELIST"])
    else:
        return None
    if world_size == 1:
        return None
    served = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if local[1] == world_size and not served:
        host = _LOOPBACK
    if host is None:
        raise InputError(
            "MASTER_ADDR must name the machine of process 0; with mpirun, add -x MASTER_ADDR=HOST"
        )
    port = int(env.get("MASTER_PORT") or 20000 + zlib.crc32(job.encode()) % 10000)
    return RankInfo(rank, world_size, *local, host, port, served)


def _tasks_by_node(text: str) -> list[int]:
    """`2(x3),1` to `[2, 2, 2, 1]`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _first_node(nodes: str) -> str:
    """`gpu[03-05,9],cpu1` to `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def share_cores(rank_info: RankInfo) -> None:
    """Take this process's part of the cores, unless the user or the launcher has chosen."""
    if "OMP_NUM_THREADS" not in os.environ:
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        fair = (os.cpu_count() or 1) // rank_info.local_world_size
        torch.set_num_threads(max(1, min(allowed or 1, fair, torch.get_num_threads())))


@contextmanager
def joined(
    rank_info: RankInfo | None, device: torch.device, seconds: float
) -> Iterator[ProcessGroup]:
    """The group of all the run's processes. No wait for a peer outlasts `seconds`."""
    if rank_info is None:
        yield ProcessGroup()
        return
    if rank_info.local_world_size == rank_info.world_size:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    timeout = timedelta(seconds=seconds)
    with explaining_lost_peers(rank_info.rank, timeout):
        store = _fresh_part(_open_store(rank_info), rank_info, timeout + _PATIENCE)
        hook = sys.excepthook
        dist.init_process_group(backend, None, timeout, rank_info.world_size, rank_info.rank, store)
        sys.excepthook = hook
        try:
            yield ProcessGroup(rank_info.rank, rank_info.world_size, dist.group.WORLD, timeout)
        finally:
            # After a failure NCCL may wait here for a dead peer; exiting is what frees the rest.
            if device.type == "cpu" or sys.exception() is None:
                dist.destroy_process_group()


@cache  # A script may train more than once, and the first store would still hold the port.
def _open_store(rank_info: RankInfo) -> dist.Store:
    if rank_info.file is not None:
        return dist.FileStore(rank_info.file, -1)
    if rank_info.served or rank_info.rank > 0:
        return dist.TCPStore(rank_info.host, rank_info.port, timeout=_PATIENCE)
    descriptor = None
    if rank_info.host == _LOOPBACK:  # Left to itself, the store listens on every interface.
        try:
            descriptor = socket.create_server((_LOOPBACK, rank_info.port)).detach()
        except OSError as error:
            raise InputError(
                f"port {rank_info.port} is taken; set MASTER_PORT to another"
            ) from error
    return dist.TCPStore(
        rank_info.host, rank_info.port, None, True, _PATIENCE, False, master_listen_fd=descriptor
    )


def _fresh_part(store: dist.Store, rank_info: RankInfo, patience: timedelta) -> dist.Store:
    """A part of the store that no earlier attempt has written to.

    torchrun's store outlives a restart, and its restart count differs between machines once one
    has been replaced. So process 0 invents a name, and tells it to whoever greets it; greetings
    left by the dead do no harm.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + patience.total_seconds()
    if rank_info.rank > 0:
        store.set(f"seqmill/greeting/{rank_info.rank}", name)
        store.wait([f"seqmill/answer/{name}"], patience)
        part = dist.PrefixStore(store.get(f"seqmill/answer/{name}").decode(), store)
        part.set(f"present/{rank_info.rank}", "")
        part.wait(["complete"], patience)
        return part
    part, absent = dist.PrefixStore(name, store), list(range(1, rank_info.world_size))
    while absent := [rank for rank in absent if not part.check([f"present/{rank}"])]:
        if time.monotonic() > deadline:
            raise GroupError(f"process {absent[0]} of {rank_info.world_size} never joined the run")
        for greeting in (f"seqmill/greeting/{rank}" for rank in absent):
            if store.check([greeting]):
                store.set(f"seqmill/answer/{store.get(greeting).decode()}", name)
        time.sleep(0.02)
    part.set("complete", "")
    return part
