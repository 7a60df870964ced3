"""Lets a caller end its own requests by their ids."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from kvrelay.errors import Aborted, InvalidRequest
from kvrelay_router import caller
from kvrelay_router.cluster import AbortOrder, Cluster
from kvrelay_router.field_checks import check_size
from kvrelay_router.request import MAX_ID_CHARACTERS, PromptRequest

EVERY_TENANT = "*"  # in an operator's order; no key stands for it

Result = TypeVar("Result")


class AbortedOnRequest(Aborted):
    """No failure of the server's, so a client should not try again."""

    def __init__(self) -> None:
        super().__init__("The request was aborted.")


class AbortSignal:
    """Of one prompt, and all of its choices."""

    __slots__ = ("guarded", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self.guarded: set[asyncio.Task[Any]] = set()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            for task in self.guarded:
                task.cancel()

    async def guard(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Once the signal is set, `work` is cancelled and `AbortedOnRequest` is raised."""
        with AbortGuard(self):
            return await work()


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
        self._signal.guarded.discard(self._task)
        if self._signal.is_set:
            is_ours_alone = self._task.uncancel() == self._cancellations
            if is_ours_alone and isinstance(error, asyncio.CancelledError):
                raise AbortedOnRequest from None


class AbortSignals:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Tenants, under each id that aborts the request. The empty one stands for all.
        self._running: dict[str, dict[AbortSignal, str]] = {}
        cluster.on_abort(self._obey)

    @contextmanager
    def watch(self, requests: Sequence[PromptRequest]) -> Iterator[list[AbortSignal]]:
        """A signal for each request."""
        signals = [AbortSignal() for _ in requests]
        entries = [
            (name, signal)
            for signal, request in zip(signals, requests, strict=True)
            for name in {"", request.id, request.batch_id or ""}
        ]
        for name, signal in entries:
            self._running.setdefault(name, {})[signal] = caller.tenant.get()
        try:
            yield signals
        finally:
            for name, signal in entries:
                del self._running[name][signal]
                if not self._running[name]:
                    del self._running[name]

    async def order(self, field: str, request_id: str, everything: bool) -> None:
        """Reaches the caller's requests on every router. `field` is its name for the id."""
        if not (request_id or everything):
            raise InvalidRequest(f"Send a {field}, or ask to abort all requests.", field)
        check_size(field, request_id, MAX_ID_CHARACTERS, "characters")
        await self._cluster.abort(AbortOrder(caller.tenant.get(), "" if everything else request_id))

    def _obey(self, order: AbortOrder) -> None:
        for signal, tenant in self._running.get(order.request_id, {}).items():
            if order.tenant in (tenant, EVERY_TENANT):
                signal.set()
