"""How a sweep's runs share the machine: how many train at once, on which threads and GPUs.

The number of threads changes a run's rounding. So a sweep chooses it once, from the machine and
`--jobs`, and keeps it whatever later commands ask for and however few runs are left.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from seqmill.parallel.resources import Resources, share_of_cores
from seqmill.tools.sweep.planning import Job
from seqmill.utils.memory import machine_bytes

_CORES_FOR_A_PROCESS = 4  # By default, another run starts only if each would have this many.
# A process needs about this much memory for PyTorch and its activations, and for each parameter.
_PROCESS_BYTES = 1e9
_PARAMETER_BYTES = 20


@dataclass(frozen=True)
class Sharing:
    """The part of the machine that each run of a sweep gets."""

    at_once: int  # The number of runs that train at the same time.
    threads: int  # The CPU threads of each of a run's processes.
    is_crowded: bool  # Whether that makes more threads than there are cores.
    gpus: Sequence[str]  # The machine's GPUs, as `CUDA_VISIBLE_DEVICES` names them.

    def choose_gpus(self, job: Job, busy: Iterable[str]) -> list[str]:
        """Return the least busy GPUs for a job, or none if it needs none or names its own."""
        users = Counter(busy)
        count = job.request.processes if _takes_any_gpu(job) else 0
        return sorted(self.gpus, key=lambda gpu: users[gpu])[:count]

    def environment(self, gpus: list[str]) -> dict[str, str]:
        """Return the environment of a job that has these GPUs."""
        variables = {"OMP_WAIT_POLICY": "PASSIVE"} if self.is_crowded else {}  # Or they would spin.
        variables |= os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        return variables | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})


def share_machine(jobs: Sequence[Job], at_once: int | None, threads: int | None) -> Sharing:
    """Return how some jobs share this machine, given any `--jobs` and the sweep's own threads.

    One run at a time has the threads that `seqmill train` would have, and so has every run if
    `OMP_NUM_THREADS` is set.
    """
    processes = max(job.request.processes for job in jobs)
    machine = Resources.of_this_process(torch.device("cpu"))
    cores = share_of_cores(0, [machine])
    gpus = _visible_gpus()
    is_fixed = "OMP_NUM_THREADS" in os.environ
    if at_once is None:
        if any(_takes_any_gpu(job) for job in jobs):
            at_once = len(gpus) // processes
        elif is_fixed or any(job.request.hardware.device.type != "cpu" for job in jobs):
            at_once = 1
        else:
            at_once = cores // (processes * (threads or _CORES_FOR_A_PROCESS))
        job_bytes = _PROCESS_BYTES + _PARAMETER_BYTES * max(job.parameters for job in jobs)
        at_once = max(1, int(min(at_once, len(jobs), machine_bytes() / (processes * job_bytes))))
    if threads is None:
        threads = torch.get_num_threads()
        if not is_fixed and at_once * processes > 1:
            threads = min(threads, share_of_cores(0, [machine] * (at_once * processes)))
    at_once = min(at_once, len(jobs))
    return Sharing(at_once, threads, at_once * processes * threads > cores, gpus)


def _takes_any_gpu(job: Job) -> bool:
    """Return whether a job trains on a GPU, and its recipe does not say which."""
    request = job.request
    return request.hardware.device.type == "cuda" and ":" not in request.recipe.train.device


def _visible_gpus() -> list[str]:
    """Return this process's GPUs by the numbers or the UUIDs that a child process must be given."""
    count = torch.cuda.device_count()
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in named.split(",")][:count]
    return [str(number) for number in range(count)]
