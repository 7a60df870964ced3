"""Keeps a router that cannot send a message for each token from falling behind its workers.

It must go on reading their steps as they come, so that tokens merge while their stream waits.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

_TURNS_PER_PASS = 32  # a millisecond or two of work
_WRITES_AT_ONCE = 64
_STALL_SECONDS = 0.005

Message = TypeVar("Message")


class Turns:
    """Wakes streams a few at a time. The event loop reads its sockets between two passes."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()  # at most one for each stream

    def wake(self, waiter: asyncio.Future[None]) -> None:
        if not self._waiting:
            waiter.get_loop().call_soon(self._pass)
        self._waiting.append(waiter)

    def _pass(self) -> None:
        waiting = self._waiting
        for _ in range(min(_TURNS_PER_PASS, len(waiting))):
            if not (waiter := waiting.popleft()).done():  # or its request was cancelled
                waiter.set_result(None)
        if waiting:
            asyncio.get_running_loop().call_soon(self._pass)


class WriteWindow:
    """gRPC reports all that has finished in one queue, where a read waits behind every write.

    So only a few writes are under way. One to a client that has stalled soon stops counting.
    """

    def __init__(self) -> None:
        self._writing: set[asyncio.Future[None]] = set()
        self._waiting: deque[asyncio.Future[None]] = deque()  # at most one for each stream
        self._is_timing = False

    async def write(self, send: Callable[[Message], Awaitable[None]], message: Message) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._let_in()
        try:
            await turn
            await send(message)
        finally:
            self._writing.discard(turn)
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and len(self._writing) < _WRITES_AT_ONCE:
            if not (turn := self._waiting.popleft()).done():
                self._writing.add(turn)
                turn.set_result(None)
        if self._waiting and not self._is_timing:
            self._is_timing = True
            loop = asyncio.get_running_loop()
            loop.call_later(_STALL_SECONDS, self._pass_over, set(self._writing))

    def _pass_over(self, stalled: set[asyncio.Future[None]]) -> None:
        self._is_timing = False
        self._writing -= stalled
        self._let_in()
