"""The Worker service: status, heartbeats, flushing and profiling."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc

from kvrelay.errors import RequestError
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServicer
from kvrelay.wire import HEARTBEAT_SECONDS, status_code
from kvrelay.worker.parts import Worker

Context = grpc.aio.ServicerContext[Any, Any]

# A request that a client has just seen end may still have an abort or a step on its way.
_SETTLE_SECONDS = 2.0
_SETTLE_POLL_SECONDS = 0.01


class Control(WorkerServicer):
    def __init__(self, worker: Worker) -> None:
        self._description = worker.description
        self._loop = worker.engine.loop
        self._profiler = worker.engine.profiler

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        description: pb.WorkerDescription | None = self._description
        while True:
            if not self._loop.is_stalled:
                await context.write(
                    pb.WatchResponse(description=description, status=self._status())
                )
                description = None
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(status=self._status())

    async def DropCache(
        self, request: pb.DropCacheRequest, context: Context
    ) -> pb.DropCacheResponse:
        scheduler = self._loop.scheduler
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not scheduler.is_idle:
            if time.monotonic() > deadline:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "Requests are running.")
            await asyncio.sleep(_SETTLE_POLL_SECONDS)
        scheduler.cache.evict_all()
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

    def _status(self) -> pb.WorkerStatus:
        scheduler, counters = self._loop.scheduler, self._loop.counters
        return pb.WorkerStatus(
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            pages=pb.PageCounts(**scheduler.cache.counts()._asdict()),
            prompt_rows=counters.prompt_rows,
            decode_rows=counters.decode_rows,
        )
