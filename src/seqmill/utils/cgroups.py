"""The limits that a container or a Slurm job puts on this process, through Linux's cgroups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """Return the most bytes that this process's cgroups allow, or infinity if they set no limit."""
    limits = [math.inf]
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # These are of cgroup v2 and v1.
            limits += _read_numbers(folder / name)
    return min(limits)


def cpu_quota() -> float:
    """Return how many cores' time this process's cgroups allow, or infinity if there is no cap."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match [number for name in names for number in _read_numbers(folder / name)]:
                case [quota, period]:
                    quotas.append(quota / period)
    return min(quotas)


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and of each above it, whose limits all bind."""
    try:
        lines = _MEMBERSHIP.read_text("utf-8", "surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Under cgroup v2 there is one hierarchy, which lists no controllers.
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            yield from (_MOUNT / controllers / name for name in (group, *group.parents))


def _read_numbers(path: Path) -> list[int]:
    """Return the numbers in a cgroup's file, if it exists. `max` and -1 mean no limit."""
    with suppress(OSError):
        return [int(word) for word in path.read_text("ascii").split() if word.isdigit()]
    return []
