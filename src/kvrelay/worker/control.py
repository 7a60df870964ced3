"""The Worker service: status, the fleet's record, flushing and profiling."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc

from kvrelay.errors import RequestError
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServicer
from kvrelay.wire import PROPOSAL_SECONDS, status_code
from kvrelay.worker.parts import Worker

Context = grpc.aio.ServicerContext[Any, Any]

# A request that a client has just seen end may still have an abort or a step on its way.
_SETTLE_SECONDS = 2.0
_SETTLE_POLL_SECONDS = 0.01
_MESSAGE_END = 300  # characters; gRPC drops a status of over 8 KiB, and may spend 12 bytes on each


class Control(WorkerServicer):
    def __init__(self, worker: Worker) -> None:
        self._description = worker.description
        self._loop = worker.engine.loop
        self._profiler = worker.engine.profiler
        self._keeper = worker.keeper
        self._news = worker.news
        self._features = worker.features

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        await self._news.report(context.write)

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(status=self._news.status())

    async def DropCache(
        self, request: pb.DropCacheRequest, context: Context
    ) -> pb.DropCacheResponse:
        scheduler = self._loop.scheduler
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not scheduler.is_idle:
            if time.monotonic() > deadline:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Requests are running.")
            await asyncio.sleep(_SETTLE_POLL_SECONDS)
        scheduler.drop_cache()
        if self._features:
            self._features.cache.clear()
        return pb.DropCacheResponse()

    async def BeginTrace(
        self, request: pb.BeginTraceRequest, context: Context
    ) -> pb.BeginTraceResponse:
        name = f"{self._description.id}-{time.time():.3f}.trace.json.gz"
        trace = Path(request.output_dir or tempfile.gettempdir(), name)
        try:
            await self._profiler.start(trace, request.num_steps, request.record_shapes)
        except RequestError as error:
            await context.abort(status_code(error), error.message)
        return pb.BeginTraceResponse()

    async def EndTrace(self, request: pb.EndTraceRequest, context: Context) -> pb.EndTraceResponse:
        return pb.EndTraceResponse(path=str(await self._profiler.stop() or ""))

    async def Propose(self, request: pb.ProposeRequest, context: Context) -> None:
        try:
            with self._keeper.reserved_for(request.epoch):
                await context.write(pb.ProposeResponse(id=await self._keeper.check(request)))
                await asyncio.sleep(PROPOSAL_SECONDS)  # the router hangs up once it has decided
        except RequestError as error:
            await context.abort(status_code(error), _shortened(error.message))

    async def Adopt(self, request: pb.AdoptRequest, context: Context) -> pb.AdoptResponse:
        self._keeper.adopt(request.record)
        return pb.AdoptResponse()

    async def SpreadAbort(
        self, request: pb.SpreadAbortRequest, context: Context
    ) -> pb.SpreadAbortResponse:
        self._news.spread(request.order)
        return pb.SpreadAbortResponse()


def _shortened(message: str) -> str:
    if len(message) <= 2 * _MESSAGE_END:
        return message
    return f"{message[:_MESSAGE_END]}…{message[-_MESSAGE_END:]}"
