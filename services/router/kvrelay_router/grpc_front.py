"""The public gRPC service `kvrelay.v1.Inference`, and the server that also holds `Admin`."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TypeVar

from kvrelay.serving import GrpcServer
from kvrelay.v1 import admin_pb2_grpc, inference_pb2_grpc
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router import grpc_messages, grpc_pooling
from kvrelay_router.answer import ENTRIES_PER_VECTOR, count_entries, word_without_stalling
from kvrelay_router.descriptions import VERSION, describe_server
from kvrelay_router.generation import Generations
from kvrelay_router.grpc_admin import AdminService
from kvrelay_router.grpc_status import Context, errors_as_status
from kvrelay_router.metrics import RequestMeter
from kvrelay_router.pooling import PooledPrompt
from kvrelay_router.turns import WriteWindow

SERVICES = ("kvrelay.v1.Inference", "kvrelay.v1.Admin")

_READINESS_POLL_SECONDS = 0.2

Reply = TypeVar("Reply")


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, generations: Generations) -> None:
        self._generations = generations
        self._window = WriteWindow()

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        # Written, not yielded: gRPC then cancels this very task when the client goes away.
        generations = self._generations
        vocabulary = generations.model.vocabulary
        async with errors_as_status(context), self._admit(context) as meter:
            entries = len(message.input_embeds.rows) * ENTRIES_PER_VECTOR
            read = partial(grpc_messages.read_request, message)
            request = await word_without_stalling(entries, read)
            plain = grpc_messages.PlainResponses(vocabulary)
            async with generations.generate([request], meter) as deltas:
                async for delta in deltas:
                    if delta.is_plain:
                        response = plain.write(delta)
                    else:
                        write = partial(grpc_messages.write_delta, delta, vocabulary)
                        response = await word_without_stalling(count_entries(delta), write)
                    await self._window.write(context.write, response)

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        return await self._pool(message, context, grpc_pooling.write_embeddings)

    async def Classify(self, message: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        write = partial(grpc_pooling.write_classes, model=self._generations.model)
        return await self._pool(message, context, write)

    async def Abort(self, message: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with errors_as_status(context):
            grpc_messages.refuse_unknown_fields(message)
            await self._generations.aborts.order("request_id", message.request_id, message.all)
        return pb.AbortResponse()

    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with errors_as_status(context):
            token_ids = await self._generations.tokens_of(
                grpc_messages.read_tokenize(message),
                add_special_tokens=not message.no_special_tokens,
            )
        return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(
        self, message: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with errors_as_status(context):
            text = await self._generations.detokenize(
                message.token_ids, "token_ids", message.keep_special_tokens
            )
        return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(
        self, message: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with errors_as_status(context):
            return pb.GetModelInfoResponse(**self._generations.model_info())

    async def GetServerInfo(
        self, message: pb.GetServerInfoRequest, context: Context
    ) -> pb.GetServerInfoResponse:
        response = pb.GetServerInfoResponse(version=VERSION)
        async with errors_as_status(context):
            generations = self._generations
            response.info.update(describe_server(generations.model, generations.cluster))
        return response

    def _admit(self, context: Context) -> AbstractAsyncContextManager[RequestMeter]:
        seconds = context.time_remaining()
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        return self._generations.admit("grpc", math.inf if seconds is None else seconds, headers)

    async def _pool(
        self,
        message: pb.EmbedRequest | pb.ClassifyRequest,
        context: Context,
        write: Callable[[list[PooledPrompt]], Reply],
    ) -> Reply:
        entries = len(message.inputs) * ENTRIES_PER_VECTOR
        async with errors_as_status(context), self._admit(context) as meter:
            read = partial(grpc_pooling.read_pooling, message)
            requests = await word_without_stalling(entries, read)
            results = await self._generations.pool(requests, meter)
            return await word_without_stalling(entries, partial(write, results))


@asynccontextmanager
async def serve_grpc(server: GrpcServer, generations: Generations) -> AsyncIterator[None]:
    """Starts `server`. Stopping it is left to its owner."""
    admin = AdminService(generations.cluster, generations.model)
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(generations), server.server)
    admin_pb2_grpc.add_AdminServicer_to_server(admin, server.server)
    serving = generations.is_ready
    await server.start(serving)
    following = asyncio.create_task(_follow_readiness(server, generations, serving))
    try:
        yield
    finally:
        following.cancel()


async def _follow_readiness(server: GrpcServer, generations: Generations, serving: bool) -> None:
    while True:
        await asyncio.sleep(_READINESS_POLL_SECONDS)
        if generations.is_ready != serving:
            serving = not serving
            await server.set_serving(serving)
