"""A process's place in a run, as torchrun, mpirun or srun gives it in the environment."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from seqmill.utils.errors import InputError

LOOPBACK = "127.0.0.1"
_Environment = Mapping[str, str]


@dataclass(frozen=True)
class RankInfo:
    """One process's place among those of a run, and the address of their rendezvous."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int  # The number of processes on this machine.
    host: str = LOOPBACK
    port: int = 0
    launcher_hosts_store: bool = False  # Otherwise rank 0 hosts the rendezvous store.
    file: str | None = None  # With a file, the rendezvous uses it instead of a port.


def find_rank_info(env: _Environment = os.environ) -> RankInfo | None:
    """Return this process's place if torchrun, mpirun or srun started it as one of several."""
    place = _read_innermost_launcher(env)
    if place is None or place.world_size == 1:
        return None
    if place.rank >= place.world_size:
        raise InputError(f"RANK={place.rank} must be less than WORLD_SIZE={place.world_size}")
    launcher_hosts_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = env.get("MASTER_ADDR") or place.host
    if place.local_world_size == place.world_size and not launcher_hosts_store:
        host = LOOPBACK
    if not host:
        raise InputError(
            "MASTER_ADDR must name the machine of process 0; with mpirun, add -x MASTER_ADDR=HOST"
        )
    port = _number(env, "MASTER_PORT", place.port)
    return replace(place, host=host, port=port, launcher_hosts_store=launcher_hosts_store)


def _read_innermost_launcher(env: _Environment) -> RankInfo | None:
    """Return the place that the nearest launcher gave, since an outer one's variables remain.

    Enroot and many job scripts copy srun's or mpirun's numbers into `RANK` and `WORLD_SIZE`. The
    originals then count, because they also say how the processes are spread over machines.
    """
    by_mpirun, by_srun = _read_mpirun(env), _read_srun(env)
    if "RANK" in env and "WORLD_SIZE" in env:
        place = _read_torchrun(env)
        originals = [(other.rank, other.world_size) for other in (by_mpirun, by_srun) if other]
        if "TORCHELASTIC_RUN_ID" in env or (place.rank, place.world_size) not in originals:
            return place
    if by_mpirun is None and by_srun is not None and not _is_srun_task(env):
        return None
    return by_mpirun or by_srun


def _read_torchrun(env: _Environment) -> RankInfo:
    """Return the place in torch's own variables, which torchrun and many other launchers set."""
    rank, world_size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    is_one_machine = env.get("MASTER_ADDR") in (LOOPBACK, "localhost")
    # Machines usually hold consecutive ranks, so the rank itself picks a GPU in turn. If that is
    # wrong, the processes find out when they meet.
    local_rank = _number(env, "LOCAL_RANK", rank)
    local_world_size = _number(env, "LOCAL_WORLD_SIZE", world_size if is_one_machine else 1)
    return RankInfo(rank, world_size, local_rank, local_world_size, "", _port_of_job(""))


def _read_mpirun(env: _Environment) -> RankInfo | None:
    """Return the place that Open MPI gave, if it gave one."""
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    job_id = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    return RankInfo(
        _number(env, "OMPI_COMM_WORLD_RANK"),
        _number(env, "OMPI_COMM_WORLD_SIZE"),
        _number(env, "OMPI_COMM_WORLD_LOCAL_RANK"),
        _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE"),
        "",
        _port_of_job(job_id),
    )


def _read_srun(env: _Environment) -> RankInfo | None:
    """Return the place that srun gave, if it gave one."""
    if "SLURM_STEP_NUM_TASKS" not in env:
        return None
    tasks_per_node = _parse_tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])
    return RankInfo(
        _number(env, "SLURM_PROCID"),
        _number(env, "SLURM_STEP_NUM_TASKS"),
        _number(env, "SLURM_LOCALID"),
        tasks_per_node[_number(env, "SLURM_NODEID")],
        _parse_first_node(env["SLURM_STEP_NODELIST"]),
        _port_of_job(f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"),
    )


def _is_srun_task(env: _Environment) -> bool:
    """Return whether srun runs this command in each task, or task 0's variables are only inherited.

    They are inherited by a command that is typed into `srun --pty bash`, whose other tasks have
    exited, and by a batch script that was submitted from there or from any other task.
    """
    if env["SLURM_PROCID"] != "0":
        return True
    task_pid = _number(env, "SLURM_TASK_PID", 0)
    # An interactive shell gives each command its own process group, while a script shares its own.
    if "SLURM_PTY_PORT" in env and task_pid != os.getpgrp():
        return False
    try:
        return b"/slurm_script\0" not in Path(f"/proc/{task_pid}/cmdline").read_bytes()
    except OSError:
        return True


def _number(env: _Environment, name: str, default: int | None = None) -> int:
    """Return the whole number in a variable, or the default, if there is one, where it is unset."""
    text = env.get(name, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise InputError(f"the environment variable {name}={text} should be a whole number")
    return int(text)


def _port_of_job(job_id: str) -> int:
    """Return a port that all of a job's processes derive, and another job most likely does not."""
    return 20000 + zlib.crc32(job_id.encode()) % 10000


def _parse_tasks_per_node(text: str) -> list[int]:
    """Expand Slurm's counts of tasks on each node, so that `2(x3),1` gives `[2, 2, 2, 1]`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _parse_first_node(node_list: str) -> str:
    """Return the first host in a Slurm node list, so that `gpu[03-05,9],cpu1` gives `gpu03`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]
