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
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
# Starting up is slow on a busy file system, however promptly running processes answer.
_STARTUP_TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True)
class RankInfo:
    """One process's place among those of a run, and the address of their rendezvous."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int  # The number of processes on this machine.
    host: str = _LOOPBACK
    port: int = 0
    launcher_hosts_store: bool = False  # Otherwise rank 0 hosts the rendezvous store.
    file: str | None = None  # With a file, the rendezvous uses it instead of a port.


def find_rank_info(env: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Return this process's place if torchrun, mpirun or srun started it as one of several."""
    host = env.get("MASTER_ADDR")
    if "RANK" in env and "WORLD_SIZE" in env:
        rank = int(env["RANK"])
        world_size = int(env["WORLD_SIZE"])
        local_rank = int(env.get("LOCAL_RANK", 0))
        local_world_size = int(env.get("LOCAL_WORLD_SIZE", 1))
        job_id = ""
    elif "OMPI_COMM_WORLD_SIZE" in env:
        rank = int(env["OMPI_COMM_WORLD_RANK"])
        world_size = int(env["OMPI_COMM_WORLD_SIZE"])
        local_rank = int(env["OMPI_COMM_WORLD_LOCAL_RANK"])
        local_world_size = int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
        job_id = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    elif "SLURM_STEP_NUM_TASKS" in env:  # srun sets this, and the batch script itself lacks it.
        rank = int(env["SLURM_PROCID"])
        world_size = int(env["SLURM_STEP_NUM_TASKS"])
        local_rank = int(env["SLURM_LOCALID"])
        tasks_per_node = _parse_tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])
        local_world_size = tasks_per_node[int(env["SLURM_NODEID"])]
        job_id = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
        host = host or _parse_first_node(env["SLURM_STEP_NODELIST"])
    else:
        return None
    if world_size == 1:
        return None
    launcher_hosts_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if local_world_size == world_size and not launcher_hosts_store:
        host = _LOOPBACK
    if host is None:
        raise InputError(
            "MASTER_ADDR must name the machine of process 0; with mpirun, add -x MASTER_ADDR=HOST"
        )
    # A job's processes all derive the same port, and another job most likely a different one.
    port = int(env.get("MASTER_PORT") or 20000 + zlib.crc32(job_id.encode()) % 10000)
    return RankInfo(
        rank, world_size, local_rank, local_world_size, host, port, launcher_hosts_store
    )


def _parse_tasks_per_node(text: str) -> list[int]:
    """Expand Slurm's counts of tasks on each node, so that `2(x3),1` gives `[2, 2, 2, 1]`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _parse_first_node(node_list: str) -> str:
    """Return the first host in a Slurm node list, so that `gpu[03-05,9],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def share_cores(rank_info: RankInfo) -> None:
    """Limit torch to this process's share of the cores, unless `OMP_NUM_THREADS` is set."""
    if "OMP_NUM_THREADS" not in os.environ:
        allowed = os.cpu_count()
        if sys.platform == "linux":
            allowed = len(os.sched_getaffinity(0))
        fair_share = (os.cpu_count() or 1) // rank_info.local_world_size
        torch.set_num_threads(max(1, min(allowed or 1, fair_share, torch.get_num_threads())))


@contextmanager
def join_process_group(
    rank_info: RankInfo | None, device: torch.device, seconds: float
) -> Iterator[ProcessGroup]:
    """Join the run's other processes, and yield their group. Without `rank_info` there are none.

    Once they have met, no wait for a peer outlasts `seconds`.
    """
    if rank_info is None:
        yield ProcessGroup()
        return
    if rank_info.local_world_size == rank_info.world_size and sys.platform in _LOOPBACK_INTERFACES:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, _LOOPBACK_INTERFACES[sys.platform])
    backend = "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    timeout = timedelta(seconds=seconds)
    with explaining_lost_peers(rank_info.rank, timeout):
        store = _agree_on_prefix(_open_store(rank_info), rank_info, timeout + _STARTUP_TIMEOUT)
        excepthook = sys.excepthook  # torch replaces it with one that prefixes every line.
        dist.init_process_group(
            backend,
            timeout=timeout,
            world_size=rank_info.world_size,
            rank=rank_info.rank,
            store=store,
        )
        sys.excepthook = excepthook
        try:
            yield ProcessGroup(rank_info.rank, rank_info.world_size, dist.group.WORLD, timeout)
        finally:
            # After a failure NCCL may wait here for a dead peer; exiting is what frees the others.
            if device.type == "cpu" or sys.exception() is None:
                dist.destroy_process_group()


@cache  # A script may train more than once, and the first store would still hold the port.
def _open_store(rank_info: RankInfo) -> dist.Store:
    """Connect to the key-value store of the rendezvous, or host it if that falls to this rank."""
    if rank_info.file is not None:
        return dist.FileStore(rank_info.file, -1)
    if rank_info.launcher_hosts_store or rank_info.rank > 0:
        return dist.TCPStore(rank_info.host, rank_info.port, timeout=_STARTUP_TIMEOUT)
    descriptor = None
    if rank_info.host == _LOOPBACK:  # Left to itself, the store listens on every interface.
        try:
            descriptor = socket.create_server((_LOOPBACK, rank_info.port)).detach()
        except OSError as error:
            raise InputError(
                f"port {rank_info.port} is taken; set MASTER_PORT to another"
            ) from error
    return dist.TCPStore(
        rank_info.host,
        rank_info.port,
        is_master=True,
        timeout=_STARTUP_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )


def _agree_on_prefix(store: dist.Store, rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    """Return the store under a key prefix that no earlier attempt has written to.

    Every process must call this.

    torchrun's store outlives a restart, and its restart count differs between machines once one
    has been replaced. So rank 0 invents a prefix, and tells it to whoever greets it; greetings
    left by dead processes do no harm.
    """
    if rank_info.rank == 0:
        return _announce_prefix(store, rank_info.world_size, timeout)
    return _request_prefix(store, rank_info.rank, timeout)


def _announce_prefix(store: dist.Store, world_size: int, timeout: timedelta) -> dist.Store:
    """Invent a prefix, and answer greetings with it until every other rank is present under it."""
    prefix = uuid.uuid4().hex
    prefixed = dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + timeout.total_seconds()
    absent = list(range(1, world_size))
    while True:
        absent = [rank for rank in absent if not prefixed.check([f"present/{rank}"])]
        if not absent:
            break
        if time.monotonic() > deadline:
            raise GroupError(f"process {absent[0]} of {world_size} never joined the run")
        for rank in absent:
            greeting = f"seqmill/greeting/{rank}"
            if store.check([greeting]):
                store.set(f"seqmill/answer/{store.get(greeting).decode()}", prefix)
        time.sleep(0.02)
    prefixed.set("complete", "")
    return prefixed


def _request_prefix(store: dist.Store, rank: int, timeout: timedelta) -> dist.Store:
    """Greet rank 0 with a new nonce, take the prefix from its answer, and wait for all ranks."""
    nonce = uuid.uuid4().hex
    store.set(f"seqmill/greeting/{rank}", nonce)
    store.wait([f"seqmill/answer/{nonce}"], timeout)
    prefixed = dist.PrefixStore(store.get(f"seqmill/answer/{nonce}").decode(), store)
    prefixed.set(f"present/{rank}", "")
    prefixed.wait(["complete"], timeout)
    return prefixed
