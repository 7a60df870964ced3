"""Starts a worker: loads the engine, and serves it under one role."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
from collections.abc import AsyncIterator
from typing import NoReturn

from kvrelay.addresses import bind_port, join_address
from kvrelay.engine.assembly import load_engine
from kvrelay.hub import model_folder
from kvrelay.serving import GrpcServer, run_service
from kvrelay.settings import (
    EngineSettings,
    ModelSettings,
    TransferSettings,
    WorkerSettings,
    handed_over,
)
from kvrelay.transfer.lender import Lender
from kvrelay.transfer.nixl_transport import start_nixl
from kvrelay.transfer.puller import Puller
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from kvrelay.worker.control import Control
from kvrelay.worker.metrics import serve_metrics
from kvrelay.worker.parts import Role, Worker

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def listening_worker(
    role: Role,
    model: ModelSettings,
    engine_settings: EngineSettings,
    transfer: TransferSettings,
    settings: WorkerSettings,
) -> AsyncIterator[Worker]:
    """A worker that answers calls. The caller runs `worker.engine.loop`."""
    services = ["kvrelay.v1.Worker", "kvrelay.v1.PageLender", role.service]
    server = GrpcServer(settings.host, settings.port, services)
    if settings.metrics_port:  # before the slow part, so that a busy port is reported at once
        bind_port(settings.host, settings.metrics_port, "--metrics-port").close()

    folder = await asyncio.to_thread(model_folder, model.model, model.revision)
    engine = await asyncio.to_thread(load_engine, folder, engine_settings)
    worker_id = f"{role.name}-{secrets.token_hex(4)}"
    nixl = start_nixl(transfer.transport, worker_id, engine.pool)
    advertised = settings.advertise_host and join_address(settings.advertise_host, server.port)
    description = pb.WorkerDescription(
        id=worker_id,
        role=role.name,
        pid=os.getpid(),
        advertised_address=advertised,
        backend=engine.backend,
        transport="nixl" if nixl else "grpc",
        weights_id=engine.weights_id,
        page_format=engine.page_format,
        vocab_size=engine.loop.limits.vocab_size,
        context_length=engine.loop.limits.context_length,
        pool_tokens=engine.loop.limits.pool_tokens,
    )
    address = join_address(settings.host, server.port)
    worker = Worker(description, address, engine, Lender(engine, nixl), Puller(engine, nixl))

    stubs.add_WorkerServicer_to_server(Control(worker), server.server)
    stubs.add_PageLenderServicer_to_server(worker.lender, server.server)
    role.register(worker, server.server)
    if settings.metrics_port:
        serve_metrics(worker, settings.host, settings.metrics_port)
    await server.start(serving=True)
    log.info(
        "%s is at %s: %s kernels, pages over %s, a pool of %d tokens (%s).",
        *(worker_id, address, engine.backend, description.transport),
        *(description.pool_tokens, engine.page_format),
    )
    try:
        yield worker
    finally:
        await server.stop()


def run_worker(role: Role) -> NoReturn:
    """The whole of a worker program."""

    async def serve() -> None:
        async with listening_worker(
            role,
            handed_over(ModelSettings),
            handed_over(EngineSettings),
            handed_over(TransferSettings),
            handed_over(WorkerSettings),
        ) as worker:
            gc.freeze()  # a full collection would otherwise walk all of torch between two steps
            await worker.engine.loop.run()

    run_service(role.name, serve)
