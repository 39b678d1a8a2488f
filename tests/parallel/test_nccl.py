"""Joining and leaving a group on GPUs. The GPUs are mocked, and gloo stands in for NCCL."""

import os
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from groups import outcomes, results

from seqmill import InputError, TrainingError
from seqmill.parallel import failures, launch, rendezvous
from seqmill.parallel.cluster import join_process_group
from seqmill.parallel.failures import exiting_if_stuck, explaining_group_errors
from seqmill.parallel.ranks import RankInfo
from seqmill.utils.errors import GroupError, LostPeerError
from seqmill.utils.hardware import Hardware, is_out_of_memory


def mock_gpus(uuids, patch=None):
    """Show this process GPUs with these UUIDs, and return a record of what is done with them."""
    patch = patch or pytest.MonkeyPatch()
    seen = SimpleNamespace(current=[], groups=[], aborted=[])
    init_process_group = dist.init_process_group

    @contextmanager
    def device(chosen):
        seen.current.append(chosen.index)
        try:
            yield
        finally:
            seen.current.pop()

    def init(backend, device_id, **options):
        seen.groups.append((backend, device_id, os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]))
        init_process_group("gloo", **options)

    def properties(chosen):
        return SimpleNamespace(uuid=uuids[chosen.index])

    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: len(uuids))
    patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    patch.setattr(torch.cuda, "get_device_properties", properties)
    patch.setattr(torch.cuda, "device", device)
    patch.setattr(dist, "init_process_group", init)
    patch.setattr(dist.ProcessGroup, "abort", lambda group: seen.aborted.append(group.size()))
    return seen


def on_gpu(rank_info):
    return join_process_group(rank_info, Hardware.choose(turn=rank_info.local_rank).device, 30)


def fail_and_join_again(rank_info):
    os.environ |= {"LOCAL_RANK": "0", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    environment = dict(os.environ)
    seen = mock_gpus("abc")
    with suppress(ZeroDivisionError), on_gpu(rank_info) as group:
        group.subgroup([0, 1])
        raise ZeroDivisionError
    with on_gpu(rank_info) as group:
        total = int(group.all_reduce(torch.ones(())))
        assert seen.current == [rank_info.rank]
        assert "seqmill-watchdog" in [thread.name for thread in threading.enumerate()]
    assert os.environ == environment
    return total, seen.groups, sorted(seen.aborted)


def test_each_rank_binds_its_gpu_and_can_join_again_after_an_error():
    for rank, (total, groups, aborted) in enumerate(results(3, fail_and_join_again)):
        assert total == 3
        assert groups == [("cpu:gloo,cuda:nccl", torch.device("cuda", rank), "0")] * 2
        assert aborted == ([2, 3] if rank < 2 else [3])


def join_with_each(rank_info, cases):
    found = []
    for uuids_by_rank, local_ranks, nccl_hosts in cases:
        with pytest.MonkeyPatch.context() as patch:
            mock_gpus(uuids_by_rank[rank_info.rank], patch)
            patch.setenv("NCCL_HOSTID", nccl_hosts[rank_info.rank])
            try:
                with on_gpu(replace(rank_info, local_rank=local_ranks[rank_info.rank])):
                    found.append("joined")
            except InputError as error:
                found.append(str(error).partition(" of ")[0])
    return found


def test_two_ranks_never_share_a_gpu():
    refused = "processes 0 and 1 would both use the GPU a"
    cases = {
        (("a", "a"), (0, 1), ("", "")): refused,
        (("ab", "ab"), (0, 0), ("", "")): refused,
        (("ab", "ab"), (0, 2), ("", "")): refused,
        (("ab", "ba"), (0, 1), ("", "")): refused,
        (("a", "b"), (0, 1), ("", "")): "joined",  # Slurm shows each task only its own.
        (("ab", "cd"), (2, 3), ("", "")): "joined",
        (("a", "a"), (0, 1), ("x", "y")): "joined",  # NCCL takes them for two machines.
    }
    assert results(2, join_with_each, list(cases)) == [list(cases.values())] * 2


def test_one_process_makes_its_gpu_the_current_one(monkeypatch):
    seen = mock_gpus("ab", monkeypatch)
    hardware = Hardware.choose("cuda:1", "fp32")
    for context in (join_process_group(None, hardware.device, 1), hardware.autocast()):
        with context:
            assert seen.current == [1]


def test_a_gpu_that_this_torch_cannot_use_is_refused(monkeypatch):
    mock_gpus("a", monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    assert Hardware.choose().precision == "bf16"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(InputError, match=r"capability 7\.0, .* at least 7\.5"):
        Hardware.choose()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="the driver is too old"):
        Hardware.choose("cuda")


def count_threads(rank_info):
    del os.environ["OMP_NUM_THREADS"]
    os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: set(range(8, 14))
    sys.modules["seqmill.parallel.resources"].cpu_quota = lambda: 99
    torch.set_num_threads(6)
    with join_process_group(rank_info, torch.device("cpu"), 30):
        inside = torch.get_num_threads()
    return inside, torch.get_num_threads()


def test_processes_divide_the_allowed_cores_while_they_are_a_group():
    assert results(2, count_threads) == [(3, 6)] * 2


def arrive_late(rank_info):
    said = []
    rendezvous._QUIET_SECONDS, rendezvous.log.info = 0.1, said.append
    time.sleep(rank_info.rank)
    rendezvous.meet(rank_info, None, timedelta(seconds=30))
    return said


def test_a_long_wait_for_the_others_is_announced():
    assert outcomes(2, arrive_late)[0] == ["Process 0 of 2 is waiting for the others"]


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        rank_info = RankInfo(0, 2, 0, 2, port=server.getsockname()[1])
        with pytest.raises(InputError, match=f":{rank_info.port} .* set MASTER_PORT"):
            rendezvous.meet(rank_info, None, timedelta(seconds=1))


def nccl_error(kind, cause):
    return dist.DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, {kind} (run with "
        f"NCCL_DEBUG=INFO for details), NCCL version 2.28.9\nncclError: A call failed.\n"
        f"Last error:\n{cause}\nException raised from checkTimeout (most recent call first):"
    )


@pytest.mark.parametrize(
    ("kind", "cause", "error_type", "says"),
    [
        ("unhandled cuda error", "Cuda failure 2 'out of memory'", TrainingError, "micro_tokens"),
        ("unhandled cuda error", "Failed to CUDA calloc 64 bytes", TrainingError, "micro_tokens"),
        ("invalid usage", "Failed to initialize any NET plugin", TrainingError, "NCCL failed"),
        ("unhandled system error", "Cannot create /dev/shm/nccl-x", GroupError, "NCCL failed"),
        ("unhandled system error", "Connection refused", LostPeerError, "lost contact"),
        ("remote process exited", "NET/IB : error 12", LostPeerError, "lost contact"),
    ],
)
def test_an_error_of_nccl_keeps_its_cause_and_restarts_only_if_that_may_help(
    kind, cause, error_type, says
):
    newer = RuntimeError(f"NCCL AllReduce failed: {kind}\nNCCL Last Error: {cause}")
    for error in (nccl_error(kind, cause), newer):
        with pytest.raises(TrainingError) as raised, explaining_group_errors(1, timedelta(0, 9)):
            raise error
        assert type(raised.value) is error_type
        assert cause in str(raised.value) and says in str(raised.value)


def test_other_errors_are_left_alone():
    with pytest.raises(RuntimeError, match=r"^shapes$"), explaining_group_errors(0, timedelta()):
        raise RuntimeError("shapes")


def test_cublas_can_run_out_of_memory():
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"))
    assert not is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"))


@pytest.mark.parametrize("is_exchanging", [False, True])
def test_a_process_that_waits_for_its_gpu_too_long_exits_with_1(monkeypatch, capsys, is_exchanging):
    exited, exchanged, statuses = threading.Event(), threading.Event(), []

    def exit_process(status):
        statuses.append(status)
        exited.set()

    monkeypatch.setattr(failures, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(os, "_exit", exit_process)
    if is_exchanging:
        exchanged.is_set = lambda: True
    with exiting_if_stuck(1, timedelta(seconds=0.02), exchanged):
        exited.wait(0.3 if is_exchanging else 30)
    assert set(statuses) == (set() if is_exchanging else {1})
    assert ("error: process 1 lost contact" in capsys.readouterr().err) != is_exchanging


def test_a_worker_does_not_inherit_an_outer_local_rank(tmp_path, monkeypatch):
    (tmp_path / "reads_rank.py").write_text(
        "import os, pathlib\n"
        "def note(folder, info):\n"
        "    pathlib.Path(folder, str(info.rank)).write_text(os.environ['LOCAL_RANK'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "0")
    launch.launch(__import__("reads_rank").note, str(tmp_path), 2)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["0", "1"]
