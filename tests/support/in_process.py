"""A real router core and real workers, over real sockets, all on the test's event loop."""

import asyncio
import contextlib
from dataclasses import dataclass

from kvrelay.sampling.params import SamplingParams
from kvrelay.settings import (
    EngineSettings,
    FleetSettings,
    GpuSettings,
    ModelSettings,
    RouterSettings,
    TransferSettings,
    WorkerSettings,
)
from kvrelay.worker.host import listening_worker
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from kvrelay_router.cluster import Route, TokenRequest
from kvrelay_router.fleet import Fleet
from kvrelay_router.relay import Relay


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def in_background(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@contextlib.asynccontextmanager
async def running_worker(role, model, transport="grpc", port=0, **engine):
    settings = EngineSettings(**{"max_total_tokens": 4096, **engine})
    groups = ModelSettings(str(model)), settings, GpuSettings(), TransferSettings(transport)
    async with (
        listening_worker(role, *groups, WorkerSettings(port=port)) as worker,
        in_background(worker.engine.loop.run()),
    ):
        yield worker


def pages(worker):
    return worker.engine.loop.scheduler.cache.counts()


def counters(worker):
    return worker.engine.loop.counters


@dataclass
class Answer:
    tokens: list
    finish: str
    route: Route


@dataclass
class InProcessCluster:
    relay: Relay
    fleet: Fleet
    prefill: object
    decode: object

    def stream(self, prompt, max_new_tokens=8, cache_salt="", **sampling):
        params = SamplingParams(max_new_tokens, **sampling)
        return self.relay.generate(TokenRequest("test", prompt, params, cache_salt))

    async def generate(self, *arguments, **options):
        updates = [update async for update in self.stream(*arguments, **options)]
        tokens = [token for update in updates for token in update.tokens]
        return Answer(tokens, updates[-1].finish, updates[-1].route)

    async def settle(self):
        """Wait until no work is left, and check that no page is."""
        for worker in filter(None, (self.prefill, self.decode)):
            await until(lambda worker=worker: worker.engine.loop.scheduler.is_idle)
            counts = pages(worker)
            assert counts.in_use == 0
            assert counts.free + counts.cached + counts.quarantined == counts.total


@contextlib.asynccontextmanager
async def routed(prefill, decode, **router):
    """A router core in front of workers that already run."""
    fleet = Fleet(FleetSettings(prefill.address if prefill else "", decode.address, True))
    async with in_background(fleet.follow()):
        await until(lambda: fleet.can_generate)
        settings = RouterSettings(**{"disaggregate": "always", **router})
        yield InProcessCluster(Relay(fleet, settings), fleet, prefill, decode)


@contextlib.asynccontextmanager
async def in_process_cluster(
    model, disaggregate="always", colocated=False, prefill_only=None, **options
):
    """`options` go to both workers. Leaving the block checks that no page is left in use."""
    async with contextlib.AsyncExitStack() as stack:
        prefill = None
        if not colocated:
            worker = running_worker(PREFILL, model, **options | (prefill_only or {}))
            prefill = await stack.enter_async_context(worker)
        decode = await stack.enter_async_context(running_worker(DECODE, model, **options))
        cluster = await stack.enter_async_context(
            routed(prefill, decode, disaggregate=disaggregate)
        )
        yield cluster
        await cluster.settle()
