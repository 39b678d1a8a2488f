"""Joining the other processes of a run, whoever started them, and leaving them again."""

import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from seqmill.parallel.failures import exiting_if_stuck, explaining_group_errors
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.ranks import RankInfo
from seqmill.parallel.rendezvous import meet
from seqmill.parallel.resources import Resources, check_gpus_differ, share_of_cores
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import current_device, keeping_threads

_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
_NCCL_DEFAULTS = {
    # NCCL takes its buffers now, and not after a backward pass has filled torch's cache.
    "NCCL_RUNTIME_CONNECT": "0",
    # NVLink SHARP's sums may differ from run to run, so torch's deterministic mode does the same.
    "NCCL_ALGO": "^NVLS",
}


@contextmanager
def join_process_group(
    rank_info: RankInfo | None, device: torch.device, seconds: float
) -> Iterator[ProcessGroup]:
    """Join the run's other processes, and yield their group. Without `rank_info` there are none.

    Once they have met, no wait for a peer outlasts `seconds`. Inside this context the device is
    current, and torch uses this process's share of the cores, unless `OMP_NUM_THREADS` is set.
    """
    with ExitStack() as stack:
        stack.enter_context(current_device(device))
        if rank_info is None:
            yield ProcessGroup()
            return
        if dist.is_initialized():
            raise InputError(
                "seqmill makes its own process group, and this program already has one; "
                "call torch.distributed.destroy_process_group() first"
            )
        timeout = timedelta(seconds=seconds)
        stack.enter_context(_setting_variables(_transport_variables(rank_info, device)))
        stack.enter_context(explaining_group_errors(rank_info.rank, timeout))
        store, peers = meet(rank_info, Resources.of_this_process(device), timeout)
        resources = [Resources(*peer) for peer in peers]
        check_gpus_differ(resources)
        if "OMP_NUM_THREADS" not in os.environ:
            stack.enter_context(keeping_threads())
            threads = share_of_cores(rank_info.rank, resources)
            torch.set_num_threads(min(threads, torch.get_num_threads()))
        group = _create_group(rank_info, device, store, timeout)
        if device.type == "cuda":
            stack.enter_context(exiting_if_stuck(group.rank, timeout, group.exchanged))
        stack.enter_context(_closing(group, device))
        # A process that left at once would break the connections that a slower one is still making.
        group.all_gather_json(None)
        yield group


def _transport_variables(rank_info: RankInfo, device: torch.device) -> dict[str, str]:
    """Return the environment variables that gloo and NCCL are to see."""
    defaults = dict(_NCCL_DEFAULTS) if device.type == "cuda" else {}
    if rank_info.local_world_size == rank_info.world_size and sys.platform in _LOOPBACK_INTERFACES:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            defaults[name] = _LOOPBACK_INTERFACES[sys.platform]
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if device.type == "cuda":
        # On a timeout, torch would either end the process with SIGABRT, as torchrun asks it to, or
        # let it go on from a sum that is incomplete. `exiting_if_stuck` takes its place.
        variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    return variables


@contextmanager
def _setting_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside this context, and then put the caller's back."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _create_group(
    rank_info: RankInfo, device: torch.device, store: dist.Store, timeout: timedelta
) -> ProcessGroup:
    """Create torch's default group, in which gloo carries host tensors and NCCL a GPU's."""
    on_cuda = device.type == "cuda"
    excepthook = sys.excepthook  # torch replaces it with one that prefixes every line.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_cuda else "gloo",
        timeout=timeout,
        world_size=rank_info.world_size,
        rank=rank_info.rank,
        store=store,
        # Without this, NCCL from torch 2.15 on would guess the GPU from LOCAL_RANK or the rank.
        device_id=device if on_cuda else None,
    )
    sys.excepthook = excepthook
    return ProcessGroup(rank_info.rank, rank_info.world_size, dist.group.WORLD, timeout)


@contextmanager
def _closing(group: ProcessGroup, device: torch.device) -> Iterator[None]:
    """Destroy a group and its subgroups after this context, so that another can be created."""
    try:
        yield
    except BaseException:
        if device.type == "cuda":
            # Destroying would wait for NCCL's kernels, and they for a peer that may be dead. The
            # groups are aborted together, since each may wait for another's kernels to end.
            handles = [group.handle, *group.subgroup_handles]
            with ThreadPoolExecutor(len(handles), "seqmill-abort") as pool:
                for handle in handles:
                    pool.submit(handle.abort)
        raise
    finally:
        dist.destroy_process_group()
