"""Counts the requests in flight, enforces their time limits, and drains them at shutdown."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvrelay.errors import Overloaded, TimedOut, Unavailable
from kvrelay.telemetry.spans import Carrier
from kvrelay_router.serving.metrics import Api, RequestMeter, RouterMetrics

# The workers' queues are the usual limit. This one also counts requests that are still being read.
MAX_REQUESTS_AT_ONCE = 16_384

_SHUTTING_DOWN = "The router is shutting down."


class RequestTracker:
    def __init__(self, metrics: RouterMetrics, request_timeout: float) -> None:
        self.is_open = True
        self._metrics = metrics
        self._request_timeout = request_timeout
        self._deadlines: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._has_cut_short = False

    def check_open(self) -> None:
        if not self.is_open:
            raise Unavailable(_SHUTTING_DOWN)

    @asynccontextmanager
    async def admit(
        self, api: Api, timeout: float, headers: Carrier
    ) -> AsyncIterator[RequestMeter]:
        """Counts a request and enforces its time limit, even while its client stalls."""
        with self._metrics.measure(api, headers) as meter:
            self.check_open()
            if len(self._deadlines) >= MAX_REQUESTS_AT_ONCE:
                raise Overloaded(f"The router holds {MAX_REQUESTS_AT_ONCE} requests already.")
            seconds = min(timeout, self._request_timeout)
            meter.deadline = asyncio.get_running_loop().time() + seconds
            deadline = asyncio.timeout_at(meter.deadline)
            try:
                async with deadline:
                    self._deadlines.add(deadline)
                    self._idle.clear()
                    yield meter
            except TimeoutError:
                if not deadline.expired():
                    raise
                if self._has_cut_short:
                    raise Unavailable(_SHUTTING_DOWN) from None
                meter.missed_own_limit = seconds < self._request_timeout
                source = "its own limit" if meter.missed_own_limit else "--request-timeout"
                raise TimedOut(f"The request took more than {seconds:g} s ({source}).") from None
            finally:
                self._deadlines.discard(deadline)
                if not self._deadlines:
                    self._idle.set()

    async def drain(self) -> None:
        self.is_open = False
        await self._idle.wait()

    def cut_short(self) -> None:
        self.is_open = False
        self._has_cut_short = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
