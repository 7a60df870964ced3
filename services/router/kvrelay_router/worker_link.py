"""The router's connection to one worker address, through the lives of the workers there."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import grpc

from kvrelay.channels import open_channel
from kvrelay.tasks import first_to_end
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.metrics_pb2_grpc import WorkerMetricsStub
from kvrelay.v1.worker_pb2_grpc import (
    MediaIntakeStub,
    PrefillStub,
    PrefixCacheStub,
    ScorerStub,
    WorkerStub,
)
from kvrelay.wire import SILENCE_SECONDS
from kvrelay_router.cluster import Pages, WorkerInfo
from kvrelay_router.decode_stream import DecodeStream
from kvrelay_router.known_pages import KnownPages, PromptNames
from kvrelay_router.media_supply import MediaSupply
from kvrelay_router.pace import Pace
from kvrelay_router.worker_load import Load

log = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]
State = Literal["starting", "ready", "draining", "down"]

_RETRY_SECONDS = 0.1
_UNREACHED = grpc.StatusCode.UNAVAILABLE.name
_STATUS_SECONDS = 1.0
_LAST_LOOK_SECONDS = 0.1


class _Lost(Exception):
    pass


class WorkerLink:
    """It keeps what the worker reports. The `Fleet` judges from that what `state` it is in."""

    def __init__(
        self,
        role: Role,
        address: str,
        on_change: Callable[[], None],
        on_abort: Callable[[pb.AbortOrder], None] = lambda order: None,
        media: MediaSupply | None = None,
    ) -> None:
        self.role: Role = role
        self.address = address
        self.state: State = "starting"
        self.reason = ""  # why it is not ready
        self.up_since: float | None = None  # None unless a worker is answering
        self.description = pb.WorkerDescription()
        self.status = pb.WorkerStatus()
        self.standing = pb.Standing()
        self.pages = KnownPages()
        self.load = Load()
        self.pace = Pace()
        self._on_change = on_change
        self._on_abort = on_abort
        self._channel = open_channel(address)
        self._media = media
        self._intake = MediaIntakeStub(self._channel)
        self.control = WorkerStub(self._channel)
        self.prefill = PrefillStub(self._channel)
        self.scorer = ScorerStub(self._channel)
        self.metrics = WorkerMetricsStub(self._channel)
        self.prefix_cache = PrefixCacheStub(self._channel)
        self.lost = asyncio.Event()  # set when the worker that is there now has gone
        self.stream = DecodeStream(self._channel)

    @property
    def description(self) -> pb.WorkerDescription:
        return self._description

    @description.setter
    def description(self, worker: pb.WorkerDescription) -> None:
        """Placement reads these of every worker, and a message's fields are slow to read."""
        self._description = worker
        self.model_id = sys.intern(worker.model_id)
        self.kind_of_pages = sys.intern(f"{worker.weights_id}\n{worker.page_format}")
        self.longest_sequence = min(worker.pool_tokens, worker.context_length)

    @property
    def address_for_peers(self) -> str:
        return self.description.advertised_address or self.address

    def tokens_held(self, prompt: PromptNames, or_expected: bool = True) -> int:
        pages = self.pages.leading(prompt.on(self._description), or_expected)
        return pages * self._description.page_size

    @contextlib.contextmanager
    def running(self, prompt: PromptNames) -> Iterator[None]:
        """Counts a sequence, and its pages, before the worker has reported them."""
        pages, names = self.pages, prompt.on(self.description).copy()
        pages.expect(names)
        try:
            with self.load.sequence():
                yield
        finally:
            pages.stop_expecting(names)

    async def follow(self) -> None:
        """Until cancelled, keep up with the worker that is at the address."""
        try:
            while True:
                reason = await self._follow_one_worker()
                if self.up_since:
                    level = logging.INFO if self.state == "draining" else logging.WARNING
                    log.log(
                        level, "%s at %s is down: %s.", self.description.id, self.address, reason
                    )
                    self._forget_worker(reason)
                elif reason != self.reason:
                    self._note_absence(reason)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.stream.close()
            await self._channel.close()

    async def info(self) -> WorkerInfo:
        status = self.status
        if self.up_since:
            with contextlib.suppress(grpc.aio.AioRpcError):  # then its last heartbeat will do
                answer = await self.control.GetStatus(
                    pb.GetStatusRequest(), timeout=_STATUS_SECONDS
                )
                status = answer.status
        pages, description, standing = status.pages, self.description, self.standing
        adapters = standing.record.adapters.items()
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
            reason=self.reason or standing.problem,
            weights_id=description.weights_id,
            adapters=tuple(sorted(name for name, each in adapters if each.id in standing.adapters)),
            host_pages=status.host_pages,
        )

    def _note_absence(self, reason: str) -> None:
        """A worker that does not listen yet may only be loading its model."""
        is_unreached = reason.startswith(_UNREACHED)
        level = logging.INFO if is_unreached else logging.WARNING
        log.log(level, "No worker at %s: %s.", self.address, reason)
        self.reason = reason
        if not is_unreached:
            self.state = "down"

    def _forget_worker(self, reason: str) -> None:
        self.state, self.reason, self.up_since = "down", reason, None
        self.status, self.standing, self.pages = pb.WorkerStatus(), pb.Standing(), KnownPages()
        self.load.report(self.status)
        self.lost.set()
        self.lost = asyncio.Event()
        self.stream.close()
        self.stream = DecodeStream(self._channel)
        self._on_change()

    async def _follow_one_worker(self) -> str:
        """Use the worker that is there until it is lost, and return why."""
        watch = self.control.Watch(pb.WatchRequest())
        try:
            first = _as_news(await watch.read())
            if (actual := first.description.role) != self.role:
                return f"it is a {actual} worker, so list it in --{actual}-workers"
            self.state, self.reason, self.up_since = "starting", "", time.monotonic()
            self._take(first)
            streams = [self.stream.run()] if self.role == "decode" else []
            await first_to_end(self._take_news(watch), *streams)
            return "it closed the stream"
        except grpc.aio.AioRpcError as error:
            return f"{error.code().name} ({error.details()})"
        except _Lost as lost:
            return str(lost)
        finally:
            watch.cancel()

    async def _take_news(self, watch: Any) -> None:
        while True:
            reading = asyncio.create_task(watch.read())
            try:
                await asyncio.wait([reading], timeout=SILENCE_SECONDS)
                if not reading.done():  # it may be this router that was frozen
                    await asyncio.wait([reading], timeout=_LAST_LOOK_SECONDS)
                if not reading.done():
                    raise _Lost(f"it was silent for {SILENCE_SECONDS:g} s")
                self._take(_as_news(reading.result()))
            finally:
                reading.cancel()

    def _take(self, news: pb.WatchResponse) -> None:
        self.status = news.status
        self.load.report(news.status)
        self.pages.update(news.stored_names, news.evicted_names)
        if news.wanted_media and self._media:
            self._media.answer(self._intake, news.wanted_media)
        for order in news.aborts:
            self._on_abort(order)
        if news.HasField("description"):
            self.description = news.description
        if news.HasField("standing"):
            self.standing = news.standing
        if news.HasField("description") or news.HasField("standing"):
            self._on_change()


def _as_news(response: object) -> pb.WatchResponse:
    if not isinstance(response, pb.WatchResponse):
        raise _Lost("it has stopped")
    return response
