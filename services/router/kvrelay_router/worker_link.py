"""The router's connection to one worker address, through the lives of the workers there."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, Literal

import grpc

from kvrelay.channels import open_channel
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import PrefillStub, ScorerStub, WorkerStub
from kvrelay.wire import SILENCE_SECONDS
from kvrelay_router.cluster import Pages, WorkerInfo
from kvrelay_router.decode_stream import DecodeStream

log = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]

_RETRY_SECONDS = 0.1
_STATUS_SECONDS = 1.0


class _Lost(Exception):
    pass


class WorkerLink:
    def __init__(self, role: Role, address: str, on_change: Callable[[], None]) -> None:
        self.role: Role = role
        self.address = address
        self.state: Literal["starting", "ready", "down"] = "starting"
        self.description = pb.WorkerDescription()
        self.status = pb.WorkerStatus()
        self.prefill_backlog = 0  # prompt tokens that this router is waiting for it to compute
        self._on_change = on_change
        self._channel = open_channel(address)
        self.control = WorkerStub(self._channel)
        self.prefill = PrefillStub(self._channel)
        self.scorer = ScorerStub(self._channel)
        self.lost = asyncio.Event()  # set when the worker that is there now has gone
        self.stream = DecodeStream(self._channel)

    async def follow(self) -> None:
        """Until cancelled, keep `state` true to the worker that is at the address."""
        last_reason = ""
        try:
            while True:
                reason = await self._follow_one_worker()
                if self.state == "ready" or reason != last_reason:
                    name = self.description.id or "The worker"
                    log.warning("%s at %s is down: %s.", name, self.address, reason)
                last_reason = reason
                self.state = "down"
                self.status = pb.WorkerStatus()
                self.lost.set()
                self.lost = asyncio.Event()
                self.stream.close()
                self.stream = DecodeStream(self._channel)
                self._on_change()
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.stream.close()
            await self._channel.close()

    async def info(self) -> WorkerInfo:
        status, description = self.status, self.description
        if self.state == "ready":
            with contextlib.suppress(grpc.aio.AioRpcError):  # then its last heartbeat will do
                answer = await self.control.GetStatus(
                    pb.GetStatusRequest(), timeout=_STATUS_SECONDS
                )
                status = answer.status
        pages = status.pages
        return WorkerInfo(
            id=description.id,
            role=self.role,
            address=self.address,
            pid=description.pid,
            state=self.state,
            backend=description.backend,
            transport=description.transport,
            running=status.running,
            waiting=status.waiting,
            pages=Pages(pages.total, pages.free, pages.cached, pages.in_use, pages.quarantined),
            prompt_rows=status.prompt_rows,
            decode_rows=status.decode_rows,
        )

    async def _follow_one_worker(self) -> str:
        """Wait for a worker, use it until it is lost, and return why."""
        watch = self.control.Watch(pb.WatchRequest(), wait_for_ready=True)
        tasks: list[asyncio.Task[None]] = []
        try:
            self._join(await _next_heartbeat(watch, timeout=None))
            tasks.append(asyncio.create_task(self._take_heartbeats(watch)))
            if self.role == "decode":
                tasks.append(asyncio.create_task(self.stream.run()))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [task.exception() for task in tasks if task.done() and not task.cancelled()]
            raise next(filter(None, errors), _Lost("it closed the stream"))
        except grpc.aio.AioRpcError as error:
            return f"{error.code().name} ({error.details()})"
        except _Lost as lost:
            return str(lost)
        finally:
            watch.cancel()
            for task in tasks:
                task.cancel()

    def _join(self, first: pb.WatchResponse) -> None:
        if first.description.role != self.role:
            actual = first.description.role
            raise _Lost(f"it is a {actual} worker, so list it in --{actual}-workers")
        self.description, self.status = first.description, first.status
        self.state = "ready"
        log.info("%s at %s has joined.", self.description.id, self.address)
        self._on_change()

    async def _take_heartbeats(self, watch: Any) -> None:
        while True:
            self.status = (await _next_heartbeat(watch, SILENCE_SECONDS)).status


async def _next_heartbeat(watch: Any, timeout: float | None) -> pb.WatchResponse:
    try:
        async with asyncio.timeout(timeout):
            response = await watch.read()
    except TimeoutError:
        raise _Lost(f"it was silent for {timeout:g} s") from None
    if not isinstance(response, pb.WatchResponse):
        raise _Lost("it has stopped")
    return response
