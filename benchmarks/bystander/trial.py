"""Sends one large request, or several at once, beside the bystander's stream."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn

import psutil

from benchmarks.bystander.cases import Case
from benchmarks.bystander.senders import BUSY, OK, Call
from benchmarks.bystander.stream import bystander
from benchmarks.rig.deployment import Deployment

MAX_GAP_SECONDS = 0.25
MAX_PEAK_MIB = 1536  # above the idle router's
MAX_LEFT_MIB = 128
_SETTLE_SECONDS = 5.0
_SAMPLE_SECONDS = 0.01
_OUR_FAULT = {"INTERNAL", "UNKNOWN", "UNAVAILABLE", "ABORTED", "500", "503", "504"}


@dataclass(frozen=True)
class Trial:
    case: Case
    outcomes: Counter[str]
    seconds: float
    longest_gap: float
    peak_mib: float
    left_mib: float

    @property
    def misses(self) -> list[str]:
        """Of several legal requests at once, some may be told to come back later."""
        if self.case.is_legal:
            is_answered_rightly = OK in self.outcomes and self.outcomes.keys() <= {OK, BUSY}
        else:
            is_answered_rightly = not self.outcomes.keys() & {OK, *_OUR_FAULT}
        checks = {
            "outcome": is_answered_rightly,
            "gap": self.longest_gap < MAX_GAP_SECONDS,
            "peak memory": self.peak_mib <= MAX_PEAK_MIB,
            "memory left": self.left_mib <= MAX_LEFT_MIB,
        }
        return [name for name, is_met in checks.items() if not is_met]


class RouterMemory:
    """Resident MiB above what the router had when this was made."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._idle = self._process.memory_info().rss
        self.peak = 0.0

    def now(self) -> float:
        return (self._process.memory_info().rss - self._idle) / 2**20

    async def follow_peak(self) -> NoReturn:
        self.peak = 0.0
        while True:
            self.peak = max(self.peak, self.now())
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def settled(self) -> float:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while self.now() > MAX_LEFT_MIB and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_SAMPLE_SECONDS)
        return self.now()


async def run_trial(
    deployment: Deployment, memory: RouterMemory, case: Case, call: Call, at_once: int
) -> Trial:
    router = deployment.routers[0]
    async with bystander(router.url) as longest_gap:
        following = asyncio.create_task(memory.follow_peak())
        began = time.monotonic()
        outcomes = await asyncio.gather(*(call.send(router) for _ in range(at_once)))
        seconds = time.monotonic() - began
        left = await memory.settled()  # cleaning up can pause a stream too
        following.cancel()
        gap = await longest_gap()
    await deployment.until_idle()
    return Trial(case, Counter(outcomes), seconds, gap, memory.peak, left)
