"""Routers and workers started one by one, as pods are. Nothing restarts them but the caller."""

import asyncio
import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from benchmarks.rig.service import Service
from kvrelay.core.addresses import bind_port

PATIENCE_SECONDS = 180
_POLL_SECONDS = 0.05

Found = TypeVar("Found")
Row = dict[str, Any]  # an entry of GET /workers


@dataclass(frozen=True)
class Deployment:
    routers: list[Service]
    prefill: list[Service]
    decode: list[Service]

    @property
    def workers(self) -> list[Service]:
        return self.prefill + self.decode

    @property
    def services(self) -> list[Service]:
        return self.routers + self.workers

    async def rows(self, router: Service | None = None) -> dict[Service, Row]:
        """What a router says of each worker."""
        async with aiohttp.request("GET", f"{(router or self.routers[0]).url}/workers") as response:
            rows = {row["address"]: row for row in (await response.json())["workers"]}
        return {worker: rows[worker.address] for worker in self.workers}

    async def until(
        self, what: str, look: Callable[[], Awaitable[Found]], poll: float = _POLL_SECONDS
    ) -> Found:
        """The first true thing that `look` finds. A service may not be listening yet."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for service in self.services:
                service.check_alive()
            with contextlib.suppress(aiohttp.ClientConnectionError):
                if found := await look():
                    return found
            await asyncio.sleep(poll)
        raise TimeoutError(f"Waited {PATIENCE_SECONDS} s until {what}: {await self.rows()}")

    async def until_state(self, state: str, *workers: Service) -> None:
        """At every router, and of the process that is at the address now."""

        async def agree() -> bool:
            views = [await self.rows(router) for router in self.routers]
            seen = [(view[each], each.pid) for view in views for each in workers]
            return all((row["state"], row["pid"]) == (state, pid) for row, pid in seen)

        await self.until(f"{[each.name for each in workers]} are {state}", agree, poll=0.2)

    async def until_idle(self) -> None:
        """Every worker is ready, with no request, and no page in use or in quarantine."""

        async def is_idle() -> bool:
            rows = (await self.rows()).values()
            held = sum(row["pages"]["in_use"] + row["pages"]["quarantined"] for row in rows)
            return not held and not any(row["running"] or row["waiting"] for row in rows)

        await self.until_state("ready", *self.workers)
        await self.until("no page is in use", is_idle)

    async def restart(self, *workers: Service) -> list[int]:
        """Once they have ended. Returns their exit statuses."""
        statuses = [await worker.exit_status() for worker in workers]
        for worker in workers:
            worker.start()
        await self.until_state("ready", *workers)
        return statuses

    def tracebacks(self) -> list[str]:
        """The services whose logs hold one."""
        logs = {each.name: each.log.read_text(errors="replace") for each in self.services}
        return [name for name, text in logs.items() if "Traceback" in text]


@contextlib.contextmanager
def deployed(
    model: str | Path,
    logs: Path,
    worker_flags: Sequence[str] = (),
    routers: Sequence[Sequence[str]] = ((),),
    prefill: int = 2,
    decode: int = 2,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Deployment]:
    """`routers` has each router's flags. Await `until_idle` before the first request."""
    with contextlib.ExitStack() as stack:

        def reserve_port() -> int:
            """Bound and not listening, so that nothing else gets it during a restart."""
            return int(stack.enter_context(bind_port("127.0.0.1", 0)).getsockname()[1])

        def start(role: str, number: int, flags: Sequence[str]) -> Service:
            ports, log = (reserve_port(), reserve_port()), logs / f"{role}-{number}.log"
            service = Service(role, [f"--model={model}", *flags], ports, log, environment or {})
            stack.callback(service.kill)
            return service

        pools = {
            role: [start(role, number, worker_flags) for number in range(count)]
            for role, count in (("prefill", prefill), ("decode", decode))
        }
        lists = [
            f"--{role}-workers={','.join(worker.address for worker in pool)}"
            for role, pool in pools.items()
        ]
        fronts = [start("router", number, [*lists, *flags]) for number, flags in enumerate(routers)]
        yield Deployment(fronts, pools["prefill"], pools["decode"])


@contextlib.contextmanager
def log_folder() -> Iterator[Path]:
    """A temporary folder, which stays if the block fails."""
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-logs-"))
    try:
        yield folder
    except BaseException:
        print(f"The logs are in {folder}.", file=sys.stderr)
        raise
    shutil.rmtree(folder)
