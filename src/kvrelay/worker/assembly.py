"""Loads an engine and offers it on a gRPC server, under one role. Needs only grpcio and torch."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace

import grpc

from kvrelay.engine.assembly import Blueprint, load_engine
from kvrelay.settings import TransferSettings
from kvrelay.transfer.lender import Lender
from kvrelay.transfer.nixl_transport import start_nixl
from kvrelay.transfer.puller import Puller
from kvrelay.transfer.shards import LocalShard, Shard
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from kvrelay.worker.control import Control
from kvrelay.worker.followers import started_followers
from kvrelay.worker.parts import Role, Worker
from kvrelay.worker.scoring import Scorer


@contextlib.asynccontextmanager
async def assembled_worker(
    role: Role,
    blueprint: Blueprint,
    transfer: TransferSettings,
    server: grpc.aio.Server,
    address: str,
) -> AsyncIterator[Worker]:
    """The caller starts and stops `server`, and runs `worker.engine.loop`."""
    settings = replace(blueprint.settings, tp_size=blueprint.settings.ranks_of(role.name))
    if not role.decodes:
        settings = replace(settings, disable_cuda_graph=True)
    blueprint = replace(blueprint, settings=settings)
    worker_id = f"{role.name}-{secrets.token_hex(4)}"

    with started_followers(worker_id, blueprint, transfer) as followers:
        meeting = followers[0].orders.meeting if followers else None
        pipes = [follower.steps for follower in followers]
        engine = await asyncio.to_thread(load_engine, blueprint, meeting, pipes)
        nixl = start_nixl(transfer.transport, worker_id, engine.pool)
        shards: list[Shard] = [LocalShard(0, engine.pool, nixl)]
        shards += [await follower.shard() for follower in followers]

        description = pb.WorkerDescription(
            id=worker_id,
            role=role.name,
            pid=os.getpid(),
            backend=engine.backend,
            transport="nixl" if nixl else "grpc",
            weights_id=engine.weights_id,
            page_format=engine.page_format,
            vocab_size=engine.loop.limits.vocab_size,
            context_length=engine.loop.limits.context_length,
            pool_tokens=engine.loop.limits.pool_tokens,
        )
        worker = Worker(
            description, address, engine, Lender(engine, shards), Puller(engine, shards)
        )
        stubs.add_WorkerServicer_to_server(Control(worker), server)
        stubs.add_PageLenderServicer_to_server(worker.lender, server)
        stubs.add_ScorerServicer_to_server(Scorer(worker), server)
        role.register(worker, server)
        yield worker
