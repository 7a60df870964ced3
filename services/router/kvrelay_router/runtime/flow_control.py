"""Flow control for a router that is too busy to send a message for each token.

It must go on reading the workers' steps as they come, so that a stream's tokens are batched while
it waits, and the router does not fall behind.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

_WAKEUPS_PER_PASS = 32  # a millisecond or two of work
_WRITES_AT_ONCE = 64
_STALL_SECONDS = 0.005

Message = TypeVar("Message")


class StreamPacer:
    """Wakes streams a few at a time. The event loop reads its sockets between two passes."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()  # at most one for each stream
        self._woken = 0  # in this pass of the event loop

    def wake(self, waiter: asyncio.Future[None]) -> None:
        if self._woken == _WAKEUPS_PER_PASS:
            self._waiting.append(waiter)
        elif not waiter.done():  # or its request was cancelled
            waiter.set_result(None)
            if not self._woken:
                waiter.get_loop().call_soon(self._next_pass)
            self._woken += 1

    def _next_pass(self) -> None:
        self._woken = 0
        while self._waiting and self._woken < _WAKEUPS_PER_PASS:
            self.wake(self._waiting.popleft())


class WriteWindow:
    """gRPC reports all that has finished in one queue, where a read waits behind every write.

    So only a few writes are under way. One to a client that has stalled soon stops counting.
    """

    def __init__(self) -> None:
        self._writing: set[object] = set()
        self._waiting: deque[asyncio.Future[None]] = deque()  # at most one for each stream
        self._is_timing = False

    async def write(self, send: Callable[[Message], Awaitable[None]], message: Message) -> None:
        ticket = object()
        try:
            if len(self._writing) < _WRITES_AT_ONCE:  # so nobody waits
                self._writing.add(ticket)
            else:
                ticket = waiter = asyncio.get_running_loop().create_future()
                self._waiting.append(waiter)
                self._start_waiting_writes()
                await waiter
            await send(message)
        finally:
            self._writing.discard(ticket)
            if self._waiting:
                self._start_waiting_writes()

    def _start_waiting_writes(self) -> None:
        while self._waiting and len(self._writing) < _WRITES_AT_ONCE:
            if not (ticket := self._waiting.popleft()).done():
                self._writing.add(ticket)
                ticket.set_result(None)
        if self._waiting and not self._is_timing:
            self._is_timing = True
            loop = asyncio.get_running_loop()
            loop.call_later(_STALL_SECONDS, self._forget_stalled, set(self._writing))

    def _forget_stalled(self, stalled: set[object]) -> None:
        self._is_timing = False
        self._writing -= stalled
        self._start_waiting_writes()
