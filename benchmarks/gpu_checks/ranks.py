"""The checks of two ranks, which talk through NCCL on a GPU and through gloo on a CPU."""

import multiprocessing
import os
import socket
import time
from pathlib import Path

from gpu_checks.bench import ON_CPU, Bench, as_arguments, expecting_use_of, require, seqmill
from gpu_checks.fast_paths import STRETCHES
from gpu_checks.gate import PATHS, require_fast_paths, taking
from gpu_checks.toy_data import Settings
from gpu_checks.training import compare_runs

_LOOPBACK = "127.0.0.1"


def train_on_two_ranks(bench: Bench, strategy: str, variant: str) -> None:
    """Train under a strategy in fp32 and in half precision, against one process on the CPU."""
    recipe = bench.recipe(variant) | {"parallel.strategy": strategy, "parallel.timeout": 90}
    # The ranks come first, since a process cannot fork once it has run a backward pass.
    runs = {
        precision: _train_ranks(bench, precision, recipe | bench.on_device(precision))
        for precision in ("fp32", bench.machine.half_precision)
    }
    if strategy == "local_sgd":  # It learns differently from one process, by its nature.
        expected = _train_ranks(bench, "expected", recipe | bench.on_device() | ON_CPU)
    else:
        expected = bench.cpu_run(variant)
    for precision, run in runs.items():
        compare_runs(bench, run, expected, variant, precision)
    if bench.machine.device == "cuda":
        bench.note = "on two GPUs" if bench.machine.gpus > 1 else "both on one GPU"


def train_fast_on_two_ranks(bench: Bench, path: str, variant: str) -> None:
    """Train by a fast path, whose graphs hold the collectives, against one process on the CPU."""
    require_fast_paths(bench)
    recipe = bench.recipe(variant) | STRETCHES
    settings = recipe | bench.on_device("bf16") | {"parallel.timeout": 150}
    run = _train_ranks(bench, "run", settings, path)
    compare_runs(bench, run, bench.train("expected", recipe | ON_CPU), variant, "bf16")


def launch_two_processes(bench: Bench) -> None:
    """Have seqmill start two processes itself, which it must refuse to do on a single GPU."""
    out = bench.folder / "run"
    settings = bench.recipe("seq2seq") | bench.on_device() | {"parallel.processes": 2, "out": out}
    if bench.machine.gpus == 1:
        seqmill("train", *as_arguments(settings), status=2)
        bench.note = "refused, as there is one GPU"
        return
    seqmill("train", *as_arguments(settings))
    compare_runs(bench, out, bench.cpu_run("seq2seq"), "seq2seq", "fp32")


def _train_ranks(bench: Bench, name: str, settings: Settings, path: str = "plain") -> Path:
    """Start two ranks as torchrun would, wait for them, and return the run's folder."""
    out = bench.folder / name
    with socket.create_server((_LOOPBACK, 0)) as server:
        port = server.getsockname()[1]
    context = multiprocessing.get_context(bench.machine.start_method)
    ranks = []
    for rank in range(2):
        environment = _rank_environment(rank, port, share_gpu=bench.machine.gpus == 1)
        arguments = (bench, settings | {"out": out}, path, environment)
        ranks.append(context.Process(target=_be_rank, args=arguments))
        ranks[-1].start()
    try:
        while True:
            statuses = [process.exitcode for process in ranks]
            require(not any(statuses), f"the two ranks' exit statuses are {statuses}")
            if None not in statuses:
                return out
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.kill()  # After a failure, the other rank would wait for minutes.


def _rank_environment(rank: int, port: int, share_gpu: bool) -> dict[str, str]:
    """Return the variables that make a process one of two ranks, which talk on loopback only."""
    environment = {
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "LOCAL_RANK": str(rank),
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",  # Its monitor has a fixed port, and rows run side by side.
        "NCCL_DEBUG": "WARN",
    }
    if share_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
        environment |= {"NCCL_HOSTID": f"rank-{rank}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return environment


def _be_rank(bench: Bench, settings: Settings, path: str, environment: dict[str, str]) -> None:
    """Run `seqmill train` as one rank, in a process that was started for it."""
    os.environ.update(environment)
    with expecting_use_of(settings["train.device"]), taking(bench, path):
        seqmill("train", *as_arguments(settings | PATHS[path]))
