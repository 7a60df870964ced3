"""A soak from start to end."""

import asyncio
import random
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rig.caller import Caller, calling
from benchmarks.rig.checkpoints import save_adapter, save_tiny_chat_model
from benchmarks.rig.deployment import Deployment, deployed
from benchmarks.rig.memory import MemoryWatch
from benchmarks.rig.service import total
from benchmarks.soak.counters import Counters
from benchmarks.soak.faults import FaultInjector
from benchmarks.soak.report import Report
from benchmarks.soak.scripts import ADAPTER, write_scripts
from benchmarks.soak.traffic import Traffic

# A pool holds one or two of the longer requests, so eviction and retraction never stop.
_WORKER_FLAGS = ("--max-total-tokens=1536", "--chunked-prefill-size=64")
_TINY_HOST_GB, _HOST_GB = 0.001, 0.1  # about 4,000 tokens of the tiny model, and of the default
# A slow request can meet more than three faults by chance.
_ROUTER_FLAGS = ("--max-migrations=16",)


@dataclass(frozen=True)
class Plan:
    seconds: float = 600
    seed: int = 0
    clients: int = 16
    scripts: int = 140
    model: str | None = None  # None: a tiny random one
    worker_flags: tuple[str, ...] = ()


async def soak(plan: Plan, folder: Path) -> Report:
    """`folder` gets the logs. Raises `TimeoutError` if a page stays in use, or a worker away."""
    model = plan.model or save_tiny_chat_model(folder / "model")
    adapter = save_adapter(folder / "adapter", model)
    host_tier = f"--host-cache-gb={_HOST_GB if plan.model else _TINY_HOST_GB}"
    flags = [*_WORKER_FLAGS, host_tier, *plan.worker_flags]
    with deployed(model, folder, flags, [_ROUTER_FLAGS] * 2) as fleet:
        await fleet.until_idle()
        async with calling(fleet.routers[0]) as first, calling(fleet.routers[1]) as second:
            await second.post("/load_lora_adapter", lora_name=ADAPTER, lora_path=str(adapter))
            return await _disturb(plan, fleet, [first, second])


async def _disturb(plan: Plan, fleet: Deployment, callers: list[Caller]) -> Report:
    traffic = Traffic(callers, await write_scripts(callers[0], plan.seed, plan.scripts))
    faults, counters = FaultInjector(fleet, callers[0], traffic, plan.seed), Counters()
    memory = MemoryWatch([*fleet.routers, fleet.prefill[0], fleet.decode[0]])
    async with asyncio.TaskGroup() as group:
        watching = [group.create_task(counters.follow(worker)) for worker in fleet.workers]
        watching.append(group.create_task(memory.run()))
        for client in range(plan.clients):
            group.create_task(traffic.run_client(random.Random(f"{plan.seed} {client}")))
        await faults.run(plan.seconds)
        traffic.finish()
        for task in watching:
            task.cancel()
    await faults.flush()
    for worker in fleet.workers:
        await counters.scrape(worker)
    migrations = sum([total(await each.metrics(), "migrations_total") for each in fleet.routers])
    return Report(
        *(plan.seconds, traffic, faults, counters),
        *(memory.trends(), round(migrations), fleet.tracebacks()),
    )
