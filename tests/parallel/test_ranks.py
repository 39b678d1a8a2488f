"""A process's place in a run, and its share of a machine."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqmill import InputError
from seqmill.parallel import resources
from seqmill.parallel.ranks import find_rank_info
from seqmill.parallel.resources import Resources, share_of_cores
from seqmill.utils import cgroups
from seqmill.utils.memory import machine_bytes


def prefixed(prefix, **values):
    return {f"{prefix}{name}": str(value) for name, value in values.items()}


def srun(rank, **changes):
    """What srun sets, for two tasks on each of two nodes."""
    values = {"PROCID": rank, "LOCALID": rank % 2, "NODEID": rank // 2, "JOB_ID": 77, "STEP_ID": 0}
    values |= {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": "2(x2)", "STEP_NODELIST": "node[1-2]"}
    return prefixed("SLURM_", **values | {"TASK_PID": os.getpgrp()} | changes)


def mpirun(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return prefixed("OMPI_COMM_WORLD_", **values)


def torch_variables(rank, size, **more):
    return prefixed("", **{"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "node1"} | more)


def place(env):
    info = find_rank_info(env)
    return info and (info.rank, info.world_size, info.local_rank, info.local_world_size)


TERMINAL = srun(0, PTY_PORT=40405, TASK_PID=os.getpgrp() + 1)
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}
PLACES = {
    "batch script": (prefixed("SLURM_", NTASKS=4, PROCID=0, JOB_ID=7), None),
    "one task": (srun(0, STEP_NUM_TASKS=1, STEP_TASKS_PER_NODE=1), None),
    "typed in srun --pty bash": (TERMINAL, None),
    "the same in enroot": (TERMINAL | torch_variables(0, 4, LOCAL_RANK=0), None),
    "srun --pty seqmill": (srun(0, PTY_PORT=40405), (0, 4, 0, 2)),
    "a script under srun --pty": (srun(3, PTY_PORT=40405, TASK_PID=1), (3, 4, 1, 2)),
    "mpirun in the terminal": (TERMINAL | mpirun(1, 2, 1, 2), (1, 2, 1, 2)),
    "mpirun in enroot": (TERMINAL | torch_variables(0, 4) | mpirun(1, 2, 1, 2), (1, 2, 1, 2)),
    "torchrun in the terminal": (
        TERMINAL | TORCHRUN | torch_variables(0, 4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=4),
        (0, 4, 0, 4),
    ),
    "torchrun under srun": (
        srun(1) | TORCHRUN | torch_variables(11, 32, LOCAL_RANK=3, LOCAL_WORLD_SIZE=8),
        (11, 32, 3, 8),
    ),
    "srun's rank copied": (srun(3) | torch_variables(3, 4), (3, 4, 1, 2)),
    "mpirun's rank copied": (mpirun(3, 4, 1, 2) | torch_variables(3, 4), (3, 4, 1, 2)),
    "RANK alone": (torch_variables(3, 4), (3, 4, 3, 1)),
    "RANK on one machine": (torch_variables(1, 2, MASTER_ADDR="localhost"), (1, 2, 1, 2)),
    "told to be alone": (srun(3) | torch_variables(0, 1), None),
}


@pytest.mark.parametrize("case", PLACES)
def test_the_innermost_launcher_gives_the_place(case):
    env, expected = PLACES[case]
    assert place(env) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_batch_script_that_a_task_submitted_is_alone(tmp_path):
    script = tmp_path / "slurm_script"  # Slurm runs a copy of every batch script by this name.
    script.write_text("echo; read line\n")
    with subprocess.Popen(["sh", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        assert place(srun(0, TASK_PID=shell.pid)) is None


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-05,9],cpu1", "gpu03"), ("a,b[1-3]", "a"), ("r[1-2]n[07,09]", "r1n07")],
)
def test_slurm_names_the_first_node(nodes, first):
    env = srun(6, STEP_NUM_TASKS=7, STEP_TASKS_PER_NODE="2(x3),1", STEP_NODELIST=nodes)
    assert place(env) == (6, 7, 0, 1)
    assert (find_rank_info(env).host, find_rank_info(env).port) == (
        first,
        find_rank_info(srun(0)).port,
    )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (mpirun(0, 2, 0, 1), "-x MASTER_ADDR"),
        (torch_variables("", 2), "RANK= should be a whole number"),
        (torch_variables(2, 2), "RANK=2 must be less than WORLD_SIZE=2"),
        (torch_variables(0, 2, MASTER_PORT="tcp://a:1"), "MASTER_PORT=tcp://a:1 should be"),
    ],
)
def test_variables_that_name_no_place_are_refused(env, message):
    with pytest.raises(InputError, match=message):
        find_rank_info(env)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    return make


def shares(*cores_by_rank, machines="aaaa"):
    ranks = [Resources(*pair) for pair in zip(machines, map(list, cores_by_rank), strict=False)]
    return [share_of_cores(rank, ranks) for rank in range(len(ranks))]


def test_threads_are_shared_out_from_the_allowed_cores(cgroup):
    assert shares(*[range(8, 16)] * 4) == [2, 2, 2, 2]  # Under taskset, or in a job's cpuset.
    assert shares(range(6), range(6, 8)) == [6, 2]  # Each is bound to its own.
    assert shares(range(8), range(8), range(8, 16), range(8, 16)) == [4, 4, 4, 4]  # By socket.
    assert shares(*[range(6)] * 4, machines="aaab") == [2, 2, 2, 6]
    assert shares([0], [0]) == [1, 1]
    cgroup("0::/", {"cpu.max": "650000 100000"})
    assert shares(range(64), range(64)) == [3, 3]


@given(st.lists(st.sets(st.integers(0, 11), min_size=1), min_size=1, max_size=4))
def test_threads_outnumber_cores_only_to_give_each_process_one(cores_by_rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "cpu_quota", lambda: 99)
        threads = shares(*cores_by_rank)
    assert sum(count for count in threads if count > 1) <= len(set().union(*cores_by_rank))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": 10**6,
                "slurm/job_7/cpu.max": "250000 100000",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "max 100000",
            },
        ),
        (
            # A container sees its own cgroup at the root, whatever the path says.
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n0::/",
            {
                "memory/memory.limit_in_bytes": 10**6,
                "cpu,cpuacct/cpu.cfs_quota_us": 250000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/docker/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/docker/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["slurm-v2", "docker-v1"],
)
def test_the_limits_of_a_job_or_a_container_are_found(cgroup, membership, files):
    cgroup(membership, files)
    assert (machine_bytes(), cgroups.cpu_quota()) == (10**6, 2.5)
