"""The meeting of a run's processes at a key-value store, before they form a process group."""

import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from seqmill.parallel.ranks import LOOPBACK, RankInfo
from seqmill.utils.errors import GroupError, InputError
from seqmill.utils.messages import log

# Starting up is slow on a busy file system, however promptly running processes answer.
_STARTUP_TIMEOUT = timedelta(minutes=5)
_QUIET_SECONDS = 15  # A process that has waited this long for the others says so.


def meet(rank_info: RankInfo, content: Any, timeout: timedelta) -> tuple[dist.Store, list[Any]]:
    """Wait for all the processes, and return an empty store that they share, and each's `content`.

    The content travels as JSON.
    """
    with _reporting_long_wait(rank_info):
        store = _agree_on_prefix(_open_store(rank_info), rank_info, timeout + _STARTUP_TIMEOUT)
    ranks = range(rank_info.world_size)
    store.set(f"content/{rank_info.rank}", json.dumps(content))
    contents = [json.loads(store.get(f"content/{rank}")) for rank in ranks]
    # The contents may make rank 0 give up, and its store must last until all have read them.
    store.set(f"read/{rank_info.rank}", "")
    if rank_info.rank == 0:
        store.wait([f"read/{rank}" for rank in ranks])
    return store, contents


@contextmanager
def _reporting_long_wait(rank_info: RankInfo) -> Iterator[None]:
    """Say what this process is waiting for, if this context lasts long."""
    message = f"Process {rank_info.rank} of {rank_info.world_size} is waiting for the others"
    if rank_info.file is None:
        message += (
            f" at {rank_info.host}:{rank_info.port}. If they do not run this command too, "
            "set RANK=0 WORLD_SIZE=1 to train without them."
        )
    timer = threading.Timer(_QUIET_SECONDS, log.info, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@cache  # A script may train more than once, and the first store would still hold the port.
def _open_store(rank_info: RankInfo) -> dist.Store:
    """Connect to the key-value store of the rendezvous, or host it if that falls to this rank."""
    if rank_info.file is not None:
        return dist.FileStore(rank_info.file, -1)
    if rank_info.launcher_hosts_store or rank_info.rank > 0:
        return dist.TCPStore(rank_info.host, rank_info.port, timeout=_STARTUP_TIMEOUT)
    try:
        descriptor = None
        if rank_info.host == LOOPBACK:  # Left to itself, the store listens on every interface.
            descriptor = socket.create_server((LOOPBACK, rank_info.port)).detach()
        return dist.TCPStore(
            rank_info.host,
            rank_info.port,
            is_master=True,
            timeout=_STARTUP_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=descriptor,
        )
    except (OSError, OverflowError, dist.DistNetworkError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"process 0 cannot serve the others at {rank_info.host}:{rank_info.port} ({reason}); "
            "if that port is taken, set MASTER_PORT to another"
        ) from error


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
