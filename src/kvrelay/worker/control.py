"""The Worker service: status, heartbeats and flushing."""

import asyncio
import time
from typing import Any

import grpc

from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServicer
from kvrelay.wire import HEARTBEAT_SECONDS
from kvrelay.worker.parts import Worker

Context = grpc.aio.ServicerContext[Any, Any]

# A request that a client has just seen end may still have an abort or a step on its way.
_SETTLE_SECONDS = 2.0
_SETTLE_POLL_SECONDS = 0.01


class Control(WorkerServicer):
    def __init__(self, worker: Worker) -> None:
        self._description = worker.description
        self._loop = worker.engine.loop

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
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker has requests")
            await asyncio.sleep(_SETTLE_POLL_SECONDS)
        scheduler.cache.evict_all()
        return pb.DropCacheResponse()

    def _status(self) -> pb.WorkerStatus:
        scheduler, counters = self._loop.scheduler, self._loop.counters
        return pb.WorkerStatus(
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            pages=pb.PageCounts(**scheduler.cache.counts()._asdict()),
            prompt_rows=counters.prompt_rows,
            decode_rows=counters.decode_rows,
        )
