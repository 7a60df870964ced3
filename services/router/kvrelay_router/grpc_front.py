"""The public gRPC services, `kvrelay.v1.Inference` and `kvrelay.v1.Admin`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc

from kvrelay import errors
from kvrelay.serving import GrpcServer
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from kvrelay.wire import status_code
from kvrelay_router import grpc_messages
from kvrelay_router.answer import count_entries, word_without_stalling
from kvrelay_router.cluster import Cluster, ProfileRequest
from kvrelay_router.generation import Generations

log = logging.getLogger(__name__)

SERVICES = ("kvrelay.v1.Inference", "kvrelay.v1.Admin")

_READINESS_POLL_SECONDS = 0.2

_Context = grpc.aio.ServicerContext[Any, Any]


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, generations: Generations) -> None:
        self._generations = generations

    async def Generate(self, message: inference_pb2.GenerateRequest, context: _Context) -> None:
        # Written, not yielded: gRPC then cancels this very task when the client goes away.
        generations = self._generations
        vocabulary = generations.model.tokenizer.vocabulary
        async with _errors_as_status(context), generations.admit("grpc") as meter:
            request = grpc_messages.read_request(message)
            async with generations.generate([request], meter) as deltas:
                async for delta in deltas:
                    write = partial(grpc_messages.write_delta, delta, vocabulary)
                    await context.write(await word_without_stalling(count_entries(delta), write))

    async def Tokenize(
        self, message: inference_pb2.TokenizeRequest, context: _Context
    ) -> inference_pb2.TokenizeResponse:
        async with _errors_as_status(context):
            field, prompt = grpc_messages.read_text_prompt(message)
            token_ids = await self._generations.tokenize(prompt, field)
        return inference_pb2.TokenizeResponse(token_ids=token_ids)

    async def GetModelInfo(
        self, message: inference_pb2.GetModelInfoRequest, context: _Context
    ) -> inference_pb2.GetModelInfoResponse:
        async with _errors_as_status(context):
            return inference_pb2.GetModelInfoResponse(**self._generations.model_info())


class _Admin(admin_pb2_grpc.AdminServicer):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def ListWorkers(
        self, message: admin_pb2.ListWorkersRequest, context: _Context
    ) -> admin_pb2.ListWorkersResponse:
        async with _errors_as_status(context):
            workers = await self._cluster.workers()
        return admin_pb2.ListWorkersResponse(workers=map(grpc_messages.write_worker, workers))

    async def FlushCache(
        self, message: admin_pb2.FlushCacheRequest, context: _Context
    ) -> admin_pb2.FlushCacheResponse:
        async with _errors_as_status(context):
            await self._cluster.admin.flush_cache()
        return admin_pb2.FlushCacheResponse()

    async def StartProfile(
        self, message: admin_pb2.StartProfileRequest, context: _Context
    ) -> admin_pb2.StartProfileResponse:
        profile = ProfileRequest(
            message.output_dir, message.num_steps or None, message.record_shapes
        )
        async with _errors_as_status(context):
            await self._cluster.admin.start_profile(profile)
        return admin_pb2.StartProfileResponse()

    async def StopProfile(
        self, message: admin_pb2.StopProfileRequest, context: _Context
    ) -> admin_pb2.StopProfileResponse:
        async with _errors_as_status(context):
            return admin_pb2.StopProfileResponse(traces=await self._cluster.admin.stop_profile())


@asynccontextmanager
async def serve_grpc(server: GrpcServer, generations: Generations) -> AsyncIterator[None]:
    """Starts `server`. Stopping it is left to its owner."""
    cluster = generations.cluster
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(generations), server.server)
    admin_pb2_grpc.add_AdminServicer_to_server(_Admin(cluster), server.server)
    serving = cluster.is_ready
    await server.start(serving)
    following = asyncio.create_task(_follow_readiness(server, cluster, serving))
    try:
        yield
    finally:
        following.cancel()


async def _follow_readiness(server: GrpcServer, cluster: Cluster, serving: bool) -> None:
    while True:
        await asyncio.sleep(_READINESS_POLL_SECONDS)
        if cluster.is_ready != serving:
            serving = not serving
            await server.set_serving(serving)


@asynccontextmanager
async def _errors_as_status(context: _Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.RequestError as error:
        await context.abort(status_code(error), error.message)
    except grpc.aio.BaseError:  # a write to a client that has gone
        raise
    except Exception:
        log.exception("A request failed unexpectedly.")
        await context.abort(
            grpc.StatusCode.INTERNAL, "Internal error. The router's log has the details."
        )
