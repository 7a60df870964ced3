"""The cores and memory that this process may use, container limits included."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    match _cgroup_limit("cpu.max"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup_limit("memory.max") + _cgroup_limit("memory/memory.limit_in_bytes")
    return min([physical, *limits])


def _cgroup_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []
