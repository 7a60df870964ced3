"""Deals this machine's GPUs out to its workers."""

import os
import subprocess
from collections import Counter

from kvrelay.settings import GpuSettings


def visible_gpus() -> int:
    """Counted without torch, which the launcher does not load."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in listed.split(",") if name.strip() not in ("", "-1")])
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def deal_gpus(ranks_of_workers: list[int], gpus: int) -> list[GpuSettings]:
    """Each rank takes the next GPU, going round again when they run out."""
    if not gpus:
        return [GpuSettings() for _ in ranks_of_workers]
    hands, dealt = [], 0
    for ranks in ranks_of_workers:
        hands.append([(dealt + rank) % gpus for rank in range(ranks)])
        dealt += ranks
    holders = Counter(gpu for hand in hands for gpu in hand)
    return [GpuSettings(hand[0], max(holders[gpu] for gpu in hand)) for hand in hands]
