"""Whether processes' memory stays flat under a steady load."""

import asyncio
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import psutil

from benchmarks.rig.service import Service

MAX_GROWTH = 0.05
MAX_MORE_FILES = 32
LEAST_SAMPLES = 4


@dataclass(frozen=True)
class Trend:
    """Medians of the second quarter of a run, and of the last. The first warms the process up."""

    name: str
    mebibytes: tuple[float, float]  # resident
    files: tuple[float, float]

    @property
    def is_flat(self) -> bool:
        (memory, later_memory), (files, later_files) = self.mebibytes, self.files
        return later_memory <= memory * (1 + MAX_GROWTH) and later_files <= files + MAX_MORE_FILES

    def __str__(self) -> str:
        return "{:.0f} → {:.0f} MiB, {:.0f} → {:.0f} files".format(*self.mebibytes, *self.files)


class MemoryWatch:
    def __init__(self, services: Iterable[Service]) -> None:
        self._processes = {each.name: psutil.Process(each.pid) for each in services}
        self._samples: dict[str, list[tuple[float, int]]] = {name: [] for name in self._processes}

    async def run(self) -> NoReturn:
        while True:
            for name, process in self._processes.items():
                self._samples[name].append((process.memory_info().rss / 2**20, process.num_fds()))
            await asyncio.sleep(0.5)

    def trends(self) -> list[Trend]:
        return [
            Trend(name, *map(_early_and_late, zip(*samples, strict=True)))
            for name, samples in self._samples.items()
            if len(samples) >= LEAST_SAMPLES
        ]


def _early_and_late(values: tuple[float, ...]) -> tuple[float, float]:
    quarter = len(values) // 4
    return statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
