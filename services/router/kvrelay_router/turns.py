"""Wakes the streams that have news, a few at a time."""

import asyncio
import time
from collections import deque

# Longer than a turn takes. So passes shrink to one turn each, which is the rate at which gRPC
# takes in finished writes, and grow when other work makes the loop slow.
_SECONDS_PER_TURN = 200e-6
_MOST_TURNS = 64


class Turns:
    """The event loop reads its sockets between two passes. So a router that cannot keep up with a
    message for each token still takes in the workers' steps as they come, and the tokens merge
    while their stream waits for its turn. Otherwise it would fall ever further behind."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()  # at most one for each stream
        self._last_pass = 0.0

    def wake(self, waiter: asyncio.Future[None]) -> None:
        if not self._waiting:
            self._last_pass = time.perf_counter()
            waiter.get_loop().call_soon(self._pass)
        self._waiting.append(waiter)

    def _pass(self) -> None:
        waiting, now = self._waiting, time.perf_counter()
        turns, self._last_pass = 1 + int((now - self._last_pass) / _SECONDS_PER_TURN), now
        for _ in range(min(turns, _MOST_TURNS, len(waiting))):
            if not (waiter := waiting.popleft()).done():  # or its request was cancelled
                waiter.set_result(None)
        if waiting:
            asyncio.get_running_loop().call_soon(self._pass)
