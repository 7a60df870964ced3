"""The time, as something that is handed in, so that routing can also run in virtual time."""

import asyncio
from collections.abc import Callable
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float:
        """Monotonic seconds. Request deadlines are on the same scale."""

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None: ...


class EventLoopClock:
    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_later(seconds, callback)


LOOP_CLOCK: Clock = EventLoopClock()
