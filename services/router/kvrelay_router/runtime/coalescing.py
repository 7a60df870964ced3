"""Lets any number of simultaneous callers share one run of a costly read."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Coalesced(Generic[Result]):
    """Runs `read` once at a time. Callers who come during a run share the next one.

    So no caller gets a result that was read before it asked.
    """

    def __init__(self, read: Callable[[], Awaitable[Result]]) -> None:
        self._read = read
        self._running = asyncio.Lock()
        self._next: asyncio.Task[Result] | None = None

    async def __call__(self) -> Result:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
        return await asyncio.shield(self._next)  # one caller's disconnect must not fail the others

    async def _run(self) -> Result:
        async with self._running:
            self._next = None
            return await self._read()
