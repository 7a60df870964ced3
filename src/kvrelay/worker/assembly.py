"""Loads an engine and offers it on a gRPC server, under one role. Needs only grpcio and torch."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace

import grpc

from kvrelay.engine.assembly import Blueprint, LoadedEngine, load_engine
from kvrelay.engine.features import Features
from kvrelay.identity import architecture_of, tokenizer_id
from kvrelay.settings import TransferSettings
from kvrelay.transfer.lender import Lender
from kvrelay.transfer.nixl_transport import start_nixl
from kvrelay.transfer.puller import Puller
from kvrelay.transfer.rdma import enforce_rdma
from kvrelay.transfer.shards import LocalShard, Shard
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from kvrelay.worker.control import Control
from kvrelay.worker.followers import started_followers
from kvrelay.worker.host_cache import attach_host_tier
from kvrelay.worker.offers import Offers
from kvrelay.worker.parts import Role, Worker
from kvrelay.worker.record import RecordKeeper
from kvrelay.worker.scoring import Scorer
from kvrelay.worker.watch import Newsdesk


@contextlib.asynccontextmanager
async def assembled_worker(
    role: Role,
    blueprint: Blueprint,
    transfer: TransferSettings,
    server: grpc.aio.Server,
    address: str,
) -> AsyncIterator[Worker]:
    """The caller starts and stops `server`, and awaits `worker.run()`."""
    transfer = enforce_rdma(transfer)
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
        shards: list[Shard] = [LocalShard(0, engine.pool, nixl, nixl_only=transfer.require_rdma)]
        shards += [await follower.shard() for follower in followers]

        await attach_host_tier(engine, shards, settings.host_cache_gb)
        keeper = RecordKeeper(engine, blueprint.folder)
        await keeper.load_own_adapters(settings.lora_paths or ())

        description = await asyncio.to_thread(_describe, engine, blueprint)
        description.id, description.role = worker_id, role.name
        description.transport = "nixl" if nixl else "grpc"
        lender, puller = Lender(engine, shards), Puller(engine, shards)
        news = Newsdesk(description, engine, keeper)
        features = None
        if engine.decoder.tower:
            cache_bytes = settings.vision_cache_mb << 20
            features = Features(engine.loop, engine.decoder, news.intake.fetch, cache_bytes)
            engine.loop.before_planning = features.supply
        worker = Worker(
            description, address, engine, lender, puller, keeper, news, features=features
        )
        stubs.add_MediaIntakeServicer_to_server(news.intake, server)
        stubs.add_WorkerServicer_to_server(Control(worker), server)
        stubs.add_PageLenderServicer_to_server(worker.lender, server)
        stubs.add_PrefixCacheServicer_to_server(Offers(worker), server)
        stubs.add_ScorerServicer_to_server(Scorer(worker), server)
        role.register(worker, server)
        yield worker


def _describe(engine: LoadedEngine, blueprint: Blueprint) -> pb.WorkerDescription:
    limits = engine.loop.limits
    return pb.WorkerDescription(
        pid=os.getpid(),
        backend=engine.backend,
        weights_id=engine.weights_id,
        page_format=engine.page_format,
        model_id=engine.model_id,
        architecture=architecture_of(blueprint.folder),
        tokenizer_id=tokenizer_id(blueprint.tokenizer_folder()),
        vocab_size=limits.vocab_size,
        input_vocab_size=limits.input_vocab_size,
        hidden_size=limits.hidden_size,
        cannot_generate=not limits.generates,
        labels=limits.labels,
        context_length=limits.context_length,
        pool_tokens=limits.pool_tokens,
        page_size=engine.pool.page_size,
        max_running=engine.loop.scheduler.config.max_running,
        max_queued=limits.max_queued,
    )
