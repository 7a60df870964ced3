"""Assigns this machine's GPUs to its workers."""

import os
import subprocess
from collections import Counter

from kvrelay.config.settings import GpuSettings


def visible_gpus() -> int:
    """Counted without torch, which the launcher does not load."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in listed.split(",") if name.strip() not in ("", "-1")])
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def assign_gpus(ranks_of_workers: list[int], gpus: int) -> list[GpuSettings]:
    """Each rank takes the next GPU, wrapping around when they run out."""
    if not gpus:
        return [GpuSettings() for _ in ranks_of_workers]
    assignments, next_gpu = [], 0
    for ranks in ranks_of_workers:
        assignments.append([(next_gpu + rank) % gpus for rank in range(ranks)])
        next_gpu += ranks
    sharers = Counter(gpu for assigned in assignments for gpu in assigned)
    return [
        GpuSettings(assigned[0], max(sharers[gpu] for gpu in assigned)) for assigned in assignments
    ]
