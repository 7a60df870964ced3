"""Faults at random moments. They overlap, so a whole role can be out at once."""

import asyncio
import contextlib
import math
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

from benchmarks.rig.asks import RequestFailed
from benchmarks.rig.caller import Caller
from benchmarks.rig.deployment import Deployment
from benchmarks.rig.service import Service
from benchmarks.soak.scripts import ADAPTER
from benchmarks.soak.traffic import Traffic
from kvrelay.rpc.protocol import SILENCE_SECONDS

# A stutter is a freeze that ends before the routers give the worker up.
_DECK = [
    *((kind, role) for kind in ("kill", "drain", "freeze") for role in ("decode", "prefill")),
    *(("kill", "decode"), ("kill", "prefill"), ("stutter", "decode"), ("stutter", "prefill")),
    ("flush", ""),
]
_AIMING_SECONDS = 2.0


@dataclass
class Fault:
    kind: str
    worker: Service
    at: float
    found_it_busy: bool
    ended_at: float = math.inf  # when the process had gone, or ran again


class FaultInjector:
    """The first worker of each role is only ever frozen, so that its memory can be judged."""

    def __init__(self, fleet: Deployment, caller: Caller, traffic: Traffic, seed: int) -> None:
        self.injected: list[Fault] = []
        self.flushes = Counter[str]()
        self.problems: list[str] = []
        self._fleet = fleet
        self._caller = caller
        self._traffic = traffic
        self._random = random.Random(f"faults {seed}")
        self._injecting: dict[Service, asyncio.Task[None]] = {}

    async def run(self, seconds: float) -> None:
        """Returns once every worker is back. Even the shortest run kills a decode worker."""
        end, deck = time.monotonic() + seconds, [("kill", "prefill"), ("kill", "decode")]
        async with asyncio.TaskGroup() as group:
            while time.monotonic() < end or not self.injected:
                await asyncio.sleep(self._random.uniform(0.3, 3))
                deck = deck or self._random.sample(_DECK, len(_DECK))
                kind, role = deck.pop()
                if kind == "flush":
                    await self.flush()
                    continue
                pool = self._fleet.decode if role == "decode" else self._fleet.prefill
                worker = self._random.choice(pool[1:] if kind in ("kill", "drain") else pool)
                pause = self._random.uniform(0.05, SILENCE_SECONDS / 4)
                if worker in self._injecting and not self._injecting[worker].done():
                    deck.insert(0, (kind, role))
                    continue
                is_busy = await self._aim_at(worker)
                self.injected.append(fault := Fault(kind, worker, time.monotonic(), is_busy))
                self._injecting[worker] = group.create_task(self._inject(fault, pause))

    async def flush(self) -> None:
        """Under load it may be refused. In a lull it must leave every pool empty."""
        await asyncio.gather(*self._injecting.values())
        try:
            await self._caller.post("/flush_cache")
        except RequestFailed as refusal:
            self.flushes["refused under load"] += 1
            if refusal.code != 400:
                self.problems.append(f"A flush failed: {refusal}")
        async with self._traffic.paused():
            await self._fleet.until_idle()
            await self._caller.post("/flush_cache")
            self.flushes["done in a lull"] += 1
            for worker, row in (await self._fleet.rows()).items():
                if row["pages"]["free"] != row["pages"]["total"] or row["host_pages"]:
                    self.problems.append(f"{worker.name} kept pages through a flush: {row}")

    async def _aim_at(self, worker: Service) -> bool:
        """Wait a little for it to be running a request."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AIMING_SECONDS):
                while not (await worker.metrics())["sequences", "running"]:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                return True
        return False

    async def _inject(self, fault: Fault, pause: float) -> None:
        kind, worker = fault.kind, fault.worker
        if kind in ("kill", "drain"):
            worker.send(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            if (status := await worker.exit_status()) and kind == "drain":
                self.problems.append(f"{worker.name} exited with {status} on SIGTERM.")
            fault.ended_at = time.monotonic()
            await self._fleet.restart(worker)
        else:
            worker.send(signal.SIGSTOP)
            if kind == "freeze":
                await self._fleet.until_state("down", worker)
            await asyncio.sleep(pause)
            worker.send(signal.SIGCONT)
            fault.ended_at = time.monotonic()
            await self._fleet.until_state("ready", worker)
        if ADAPTER not in (await self._fleet.rows())[worker]["adapters"]:
            self.problems.append(f"{worker.name} was ready without its adapter after a {kind}.")
