"""Lets a caller end its own requests by their ids."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from kvrelay.errors import Aborted, InvalidRequest
from kvrelay_router.core.admin import EVERY_TENANT, AbortOrder
from kvrelay_router.core.cluster import Cluster
from kvrelay_router.core.field_checks import check_size
from kvrelay_router.core.request import (
    MAX_ID_CHARACTERS,
    InferenceRequest,
    current_tenant,
    has_admin_key,
)

Result = TypeVar("Result")
Stream = TypeVar("Stream", bound=AsyncGenerator[Any, None])


class AbortedOnRequest(Aborted):
    """No failure of the server's, so a client should not try again."""

    def __init__(self) -> None:
        super().__init__("The request was aborted.")


class AbortSignal:
    """Aborts one prompt, with all of its choices."""

    __slots__ = ("_streams", "guarded", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self.guarded: set[asyncio.Task[Any]] = set()
        self._streams: dict[AsyncGenerator[Any, None], asyncio.Future[None] | None] = {}

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            for task in self.guarded:
                task.cancel()
            for stream in self._streams:
                self._streams[stream] = asyncio.ensure_future(_close_if_idle(stream))

    @asynccontextmanager
    async def closing(self, stream: Stream) -> AsyncIterator[Stream]:
        """`aclosing`, and also at the signal, even while the stream's reader waits for a client."""
        self._streams[stream] = None
        try:
            yield stream
        finally:
            del self._streams[stream]
            await stream.aclose()

    async def guard(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Once the signal is set, `work` is cancelled and `AbortedOnRequest` is raised."""
        with AbortGuard(self):
            return await work()


async def _close_if_idle(stream: Any) -> None:
    if not stream.ag_running:  # otherwise its reader is in a guard, and has been cancelled
        await stream.aclose()


class AbortGuard:
    """Once the signal is set, a block under it is cancelled and raises `AbortedOnRequest`.

    It is `asyncio.timeout` at a fraction of the cost: a stream enters it again for each token.
    """

    __slots__ = ("_cancellations", "_signal", "_task")

    def __init__(self, signal: AbortSignal) -> None:
        self._signal = signal

    def __enter__(self) -> None:
        if self._signal.is_set:
            raise AbortedOnRequest
        task = asyncio.current_task()  # each time, since any task may resume a generator
        assert task
        self._task, self._cancellations = task, task.cancelling()
        self._signal.guarded.add(task)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        task = self._task
        del self._task  # its exception refers to this guard, and a cycle would keep the request
        self._signal.guarded.discard(task)
        if self._signal.is_set:
            is_ours_alone = task.uncancel() == self._cancellations
            if is_ours_alone and isinstance(error, asyncio.CancelledError):
                raise AbortedOnRequest from None


class AbortSignals:
    """The signals of all running requests, by the ids that abort them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Tenants, under each id that aborts the request. The empty one stands for all.
        self._running: dict[str, dict[AbortSignal, str]] = {}
        cluster.on_abort(self._obey)

    @contextmanager
    def watch(self, requests: Sequence[InferenceRequest]) -> Iterator[list[AbortSignal]]:
        """A signal for each request."""
        signals = [AbortSignal() for _ in requests]
        entries = [
            (name, signal)
            for signal, request in zip(signals, requests, strict=True)
            for name in {"", request.id, request.batch_id or ""}
        ]
        for name, signal in entries:
            self._running.setdefault(name, {})[signal] = current_tenant.get()
        try:
            yield signals
        finally:
            for name, signal in entries:
                del self._running[name][signal]
                if not self._running[name]:
                    del self._running[name]

    async def order(self, field: str, request_id: str, everything: bool) -> None:
        """Reaches the caller's requests on every router, and with the admin key everyone's.

        `field` is the caller's name for the id.
        """
        if not (request_id or everything):
            raise InvalidRequest(f"Send a {field}, or ask to abort all requests.", field)
        check_size(field, request_id, MAX_ID_CHARACTERS, "characters")
        tenant = EVERY_TENANT if has_admin_key.get() else current_tenant.get()
        await self._cluster.abort(AbortOrder(tenant, "" if everything else request_id))

    def _obey(self, order: AbortOrder) -> None:
        for signal, tenant in self._running.get(order.request_id, {}).items():
            if order.tenant in (tenant, EVERY_TENANT):
                signal.set()
