"""What a worker tells the routers that watch it. Each message is also a heartbeat."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kvrelay.engine.assembly import LoadedEngine
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import HEARTBEAT_SECONDS
from kvrelay.worker.media_intake import MediaIntake
from kvrelay.worker.record import RecordKeeper

_GATHER_SECONDS = 0.05  # between two messages, so that a busy worker's news merges
_BUSY_POLL_SECONDS = 0.1
_NAMES_PER_MESSAGE = 1 << 15  # a few milliseconds for each side
_MOST_UNSENT_ABORTS = 4096


@dataclass(eq=False)
class _Watcher:
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    aborts: deque[pb.AbortOrder] = field(default_factory=lambda: deque(maxlen=_MOST_UNSENT_ABORTS))


class Newsdesk:
    def __init__(
        self, description: pb.WorkerDescription, engine: LoadedEngine, keeper: RecordKeeper
    ) -> None:
        self._description = description
        self._engine = engine
        self._keeper = keeper
        self._is_draining = False
        self._watchers: set[_Watcher] = set()
        self.intake = MediaIntake()
        keeper.on_change = self.intake.on_change = self._wake_watchers

    @property
    def is_watched(self) -> bool:
        return bool(self._watchers)

    def announce_drain(self) -> None:
        self._is_draining = True
        self._wake_watchers()

    def spread(self, order: pb.AbortOrder) -> None:
        for watcher in self._watchers:
            watcher.aborts.append(order)
        self._wake_watchers()

    def status(self) -> pb.WorkerStatus:
        scheduler, counters = self._engine.loop.scheduler, self._engine.loop.counters
        return pb.WorkerStatus(
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            pages=pb.PageCounts(**scheduler.cache.counts()._asdict()),
            prompt_rows=counters.prompt_rows,
            decode_rows=counters.decode_rows,
            backlog_tokens=scheduler.backlog_tokens,
            lowest_priority=scheduler.waiting.lowest_priority,
            host_pages=scheduler.host_pages,
        )

    async def report(self, send: Callable[[pb.WatchResponse], Awaitable[None]]) -> None:
        """To one router, until cancelled."""
        watcher = _Watcher()
        self._watchers.add(watcher)
        try:
            await self._report(watcher, send)
        finally:
            self._watchers.remove(watcher)

    async def _report(
        self, watcher: _Watcher, send: Callable[[pb.WatchResponse], Awaitable[None]]
    ) -> None:
        loop, told = self._engine.loop, pb.WatchResponse()
        with loop.scheduler.cache.directory.followed(watcher.has_news.set) as names:
            while True:
                if loop.is_stalled:
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                    continue
                watcher.has_news.clear()
                stored, evicted = names.take(_NAMES_PER_MESSAGE)
                response = self._changes_since(told)
                response.stored_names, response.evicted_names = b"".join(stored), b"".join(evicted)
                response.aborts.extend(watcher.aborts)
                watcher.aborts.clear()
                await send(response)
                await asyncio.sleep(_GATHER_SECONDS)
                if not names:
                    await self._next_news(watcher, response.status)

    def _changes_since(self, told: pb.WatchResponse) -> pb.WatchResponse:
        """Also brings `told` up to date."""
        engine, keeper, description = self._engine, self._keeper, self._description
        description.weights_id, description.model_id = engine.weights_id, engine.model_id
        standing = pb.Standing(
            record=keeper.record,
            is_applying=keeper.is_applying,
            has_stale_weights=keeper.has_stale_weights,
            adapters=sorted(engine.adapters.ids),
            problem=keeper.problem,
            is_draining=self._is_draining,
        )
        changes = pb.WatchResponse(
            description=None if description == told.description else description,
            standing=None if standing == told.standing else standing,
            status=self.status(),
            wanted_media=self.intake.wanted,
        )
        told.description.CopyFrom(description)
        told.standing.CopyFrom(standing)
        return changes

    async def _next_news(self, watcher: _Watcher, told: pb.WorkerStatus) -> None:
        """Its load is polled, so that a step pays nothing for being watched."""
        scheduler = self._engine.loop.scheduler
        due = time.monotonic() + HEARTBEAT_SECONDS - _GATHER_SECONDS
        while (len(scheduler.active), len(scheduler.waiting)) == (told.running, told.waiting):
            left = due - time.monotonic()
            if left <= 0 or watcher.has_news.is_set():
                return
            with contextlib.suppress(TimeoutError):
                seconds = left if scheduler.is_idle else min(left, _BUSY_POLL_SECONDS)
                await asyncio.wait_for(watcher.has_news.wait(), seconds)

    def _wake_watchers(self) -> None:
        for watcher in self._watchers:
            watcher.has_news.set()
