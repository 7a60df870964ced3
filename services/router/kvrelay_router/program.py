"""The life of one router process."""

import asyncio
import contextlib
import gc
import os
from typing import NoReturn

from kvrelay.identity import architecture_of, tokenizer_id
from kvrelay.serving import run_service
from kvrelay.settings import FleetSettings, ModelSettings, RouterSettings, handed_over
from kvrelay.tasks import first_to_end
from kvrelay.text.tokenizer import keep_torch_out
from kvrelay_router.fleet import Fleet
from kvrelay_router.fleet_metrics import FleetMetrics
from kvrelay_router.fronts import serve_fronts
from kvrelay_router.generation import Generations
from kvrelay_router.membership import Expected
from kvrelay_router.process_metrics import ProcessMetrics
from kvrelay_router.relay import Relay
from kvrelay_router.served_model import ServedModel
from kvrelay_router.siblings import Siblings

# For one of several processes to meet the workers, before it takes its share of the callers.
_JOINING_SECONDS = 3.0


def run_router(settings: RouterSettings, siblings: Siblings) -> NoReturn:
    draining, serving = asyncio.Event(), list[Generations]()

    async def leave() -> None:
        await draining.wait()
        for generations in serving:
            await generations.drain()

    async def live() -> None:
        await first_to_end(_serve(settings, siblings, serving), leave())

    keep_torch_out()
    # gRPC's event engine wakes three more threads for each message from a worker, which is a
    # quarter of what a lone stream costs. Without it, the thread that polls also reads.
    os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")
    run_service("router", live, draining, hears_twice=siblings.place is not None)


async def _serve(settings: RouterSettings, siblings: Siblings, serving: list[Generations]) -> None:
    fleet = Fleet(handed_over(FleetSettings), siblings=siblings)
    relay = Relay(fleet, settings)
    following: list[asyncio.Task[None]] = []

    async def prepare(generations: Generations) -> None:
        serving.append(generations)
        metrics, of_fleet = generations.metrics, FleetMetrics(fleet, relay.lobby)
        metrics.of_workers = of_fleet.exposition
        following.append(asyncio.create_task(fleet.follow(_expected(generations.model))))
        if siblings.place:
            of_fleet.count_waiting_in(metrics.registry)
            of_processes = ProcessMetrics(metrics.registry, siblings, siblings.place.name)
            metrics.of_processes = of_processes.exposition
            await _join(fleet)

    model = handed_over(ModelSettings)
    async with serve_fronts(relay, model, settings, siblings, prepare):
        gc.freeze()  # a full collection would otherwise pause every stream to walk the imports
        await following[0]


def _expected(model: ServedModel) -> Expected:
    return Expected(
        architecture_of(model.folder) if model.folder else "",
        tokenizer_id(model.tokenizer_folder) if model.tokenizer_folder else "",
    )


async def _join(fleet: Fleet) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_JOINING_SECONDS):
            while not fleet.can_generate:
                await fleet.next_change()
