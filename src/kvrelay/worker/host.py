"""A worker as a service: its port, health, reflection, metrics and program."""

import asyncio
import contextlib
import gc
import logging
import os
import time
from collections.abc import AsyncIterator
from typing import NoReturn

import torch

from kvrelay.addresses import bind_port, join_address
from kvrelay.engine.assembly import Blueprint
from kvrelay.engine.headroom import Headroom
from kvrelay.hub import model_folder
from kvrelay.serving import GrpcServer, run_service
from kvrelay.settings import (
    EngineSettings,
    FetchedModel,
    GpuSettings,
    ModelSettings,
    TransferSettings,
    WorkerSettings,
    handed_over,
)
from kvrelay.tasks import first_to_end
from kvrelay.wire import HEARTBEAT_SECONDS
from kvrelay.worker.assembly import assembled_worker
from kvrelay.worker.metrics import offer_metrics, serve_metrics
from kvrelay.worker.parts import Role, Worker

log = logging.getLogger(__name__)

_READINESS = "readiness"  # a name in the gRPC health service
_LINGER_SECONDS = 1.0  # the streams that have left come back for their pages
_DRAIN_POLL_SECONDS = 0.02
# On shared cores, routers and transfers then interrupt prefill, not decode. More could starve it.
_PREFILL_NICENESS = 5


@contextlib.asynccontextmanager
async def listening_worker(
    role: Role,
    model: ModelSettings,
    engine: EngineSettings,
    gpus: GpuSettings,
    transfer: TransferSettings,
    settings: WorkerSettings,
    draining: asyncio.Event | None = None,
) -> AsyncIterator[Worker]:
    """A worker that answers calls. The caller awaits `worker.run()`."""
    services = [
        role.service,
        *(f"kvrelay.v1.{name}" for name in ("Worker", "PageLender", "PrefixCache", "Scorer")),
        "kvrelay.v1.MediaIntake",
        "kvrelay.v1.WorkerMetrics",
    ]
    server = GrpcServer(settings.host, settings.port, services)
    if settings.metrics_port:  # before the slow part, so that a busy port is reported at once
        bind_port(settings.host, settings.metrics_port, "--metrics-port").close()

    dummy = model.load_format == "dummy"
    where = handed_over(FetchedModel).folder or model.model
    folder = await asyncio.to_thread(model_folder, where, model.revision, weights=not dummy)
    blueprint = Blueprint(
        *(folder, engine, gpus, dummy, model.tokenizer_path),
        overrides=model.json_model_override_args,
        is_embedding=model.is_embedding,
    )
    address = join_address(settings.host, server.port)
    async with assembled_worker(role, blueprint, transfer, server.server, address) as worker:

        def is_ready() -> bool:
            """Until a router has found it, it cannot know which weights the fleet wants."""
            is_leaving = draining is not None and draining.is_set()
            return worker.news.is_watched and not (is_leaving or worker.keeper.has_stale_weights)

        about = worker.description
        if settings.advertise_host:
            about.advertised_address = join_address(settings.advertise_host, server.port)
        offer_metrics(worker, server.server)
        if settings.metrics_port:
            serve_metrics(worker, settings.host, settings.metrics_port, is_ready)
        await server.start(serving=True)
        log.info(
            "%s is at %s: %s kernels on %s, pages over %s, a pool of %d tokens (%s).",
            *(about.id, address, about.backend, worker.engine.pool.raw.device),
            *(about.transport, about.pool_tokens, about.page_format),
        )
        reporting = asyncio.create_task(server.report_health(_READINESS, is_ready))
        headroom = Headroom(worker.engine.pool, worker.engine.loop.scheduler)
        preparing = asyncio.create_task(headroom.run())
        try:
            yield worker
        finally:
            reporting.cancel()
            preparing.cancel()
            await server.stop()


async def drain(worker: Worker) -> None:
    """Have the routers move its streams away. Those with nowhere to go finish here."""
    log.info("Draining.")
    worker.news.announce_drain()
    last_busy = time.monotonic()
    while worker.news.is_watched and time.monotonic() - last_busy < _LINGER_SECONDS:
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        if not worker.engine.loop.scheduler.is_idle:
            last_busy = time.monotonic()


def run_worker(role: Role) -> NoReturn:
    """The whole of a worker program."""
    draining, loaded = asyncio.Event(), list[Worker]()
    if not (role.decodes or torch.cuda.device_count()):
        os.nice(_PREFILL_NICENESS)  # before it starts its threads, which inherit this

    async def work() -> None:
        async with listening_worker(
            role,
            handed_over(ModelSettings),
            handed_over(EngineSettings),
            handed_over(GpuSettings),
            handed_over(TransferSettings),
            handed_over(WorkerSettings),
            draining,
        ) as worker:
            loaded.append(worker)
            gc.freeze()  # a full collection would otherwise walk all of torch between two steps
            running = asyncio.create_task(worker.run())
            while not worker.engine.loop.is_stalled:
                if (await asyncio.wait([running], timeout=HEARTBEAT_SECONDS))[0]:
                    running.result()
            raise RuntimeError("A step has made no progress for minutes.")

    async def leave() -> None:
        await draining.wait()
        for worker in loaded:
            await drain(worker)

    run_service(role.name, lambda: first_to_end(work(), leave()), draining)
