"""Launchers other than our own."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from groups import forked_training, kill_tree, layout, read_until, started, train_together
from support import ONE_UPDATE, assert_same_run, words


def slurm(rank, **changes):
    """What srun sets, for two tasks on one node."""
    values = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 77, "STEP_ID": 0}
    values |= {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "node1"} | changes
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def expected(recipe, tmp_path):
    """Makes the same run on two processes of our own."""

    def run():
        train_together(recipe | layout(2) | {"out": str(tmp_path / "expected")})
        return tmp_path / "expected"

    return run


def test_slurms_variables(recipe, expected):
    shared = os.environ | {"MASTER_PORT": free_port()}
    first, second = (forked_training(recipe, env=shared | slurm(rank)) for rank in (0, 1))
    with first as a, second as b:
        assert "The run finished" in a.stderr.read() and not b.stderr.read()
        assert a.wait() == b.wait() == 0
    assert_same_run(recipe["out"], expected())


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_mpirun(recipe, expected):
    options = ["--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    twice = f"import seqmill; seqmill.train({recipe | ONE_UPDATE}); seqmill.train({recipe})"
    with started(["mpirun", "-np", "2", *options, sys.executable, "-c", twice]) as child:
        assert child.stderr.read().count("The run finished") == 1 and child.wait() == 0
    assert_same_run(recipe["out"], expected())


@pytest.fixture
def machines():
    """Two network namespaces, 10.0.0.1 and 10.0.0.2, with a cable between them."""
    names = [f"seqmill-{os.getpid()}-{n}" for n in (1, 2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev eth0")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set eth0 up")
        yield names, ip


def test_two_machines_finish_after_one_is_lost_and_comes_back(recipe, expected, machines):
    names, ip = machines
    recipe |= {"train.steps": 120, "checkpoint.every": 7, "parallel.timeout": 10}

    def torchrun(number):
        command = ["ip", "netns", "exec", names[number], sys.executable]
        command += ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400", "--rdzv-id=test"]
        command += [f"--local-addr=10.0.0.{number + 1}"]
        command += [f"--rdzv-conf=is_host={1 - number},keep_alive_interval=1"]
        command += ["-m", "seqmill", "train", *words(recipe)]
        variables = {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return started(command, env=os.environ | variables)

    with torchrun(0) as first:
        with torchrun(1) as second:
            read_until(first, "update 20/")
            # Unplugged first, so that nothing tells the survivor.
            ip(f"-n {names[1]} link set eth0 down")
            kill_tree(second)
        read_until(first, "lost contact with another")
        ip(f"-n {names[1]} link set eth0 up")
        with torchrun(1) as second:
            assert "Resuming after update" in read_until(first, "The run finished")
            assert first.wait() == second.wait() == 0
    assert_same_run(recipe["out"], expected())
