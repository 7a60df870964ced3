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

    def __init__(self) -> None:
        self._is_set = False
        self._guarded: set[asyncio.Task[Any]] = set()

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            for task in self._guarded:
                task.cancel()

    async def guard(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Once the signal is set, `work` is cancelled and `AbortedOnRequest` is raised."""
        if self._is_set:
            raise AbortedOnRequest
        # What `asyncio.timeout` does, at a tenth of its cost: this runs for every token.
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        self._guarded.add(task)
        try:
            return await work()
        except asyncio.CancelledError:
            if self._is_set and task.cancelling() == cancellations + 1:  # ours alone
                raise AbortedOnRequest from None
            raise
        finally:
            self._guarded.discard(task)
            if self._is_set:
                task.uncancel()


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
