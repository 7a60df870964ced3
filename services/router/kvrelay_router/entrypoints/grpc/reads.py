"""Bounds the gRPC messages that are arriving.

gRPC tells a message's size only once all of it is in memory, so each read counts as one of the
largest size. Until a call's read starts, flow control holds its sender to 64 KiB.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Coroutine
from functools import partial
from typing import Any

from kvrelay.errors import Overloaded, TimedOut
from kvrelay.rpc.convert import Context
from kvrelay_router.core.request import MAX_UPLOAD_SECONDS, current_tenant
from kvrelay_router.runtime.offload import offload

MAX_WAITING_CALLS = 1024
MAX_WAIT_SECONDS = 120.0

_COPY_SECONDS_PER_BYTE = 2e-9
_BUSY = "Too many gRPC messages are being received. Try again later."

_Sender = tuple[str, str]  # a connection and a tenant, since a proxy's connection carries many


class ReadSlots:
    """Stalled senders cannot keep a new call out, and new calls cannot end every slow upload.

    A sender may hold `share` of the slots. Its further calls wait, and end no read: they are
    only behind its own uploads. The newest waiting call goes first. Once no slot has changed
    hands for `stall_seconds`, the newer half of the reads are preempted for other senders' calls.
    """

    def __init__(
        self, slots: int, max_message_bytes: int, stall_seconds: float, share: float = math.inf
    ) -> None:
        self._longest_copy = max_message_bytes * _COPY_SECONDS_PER_BYTE
        self._slots = slots
        self._stall_seconds = stall_seconds
        self._share = share
        self._held: Counter[_Sender] = Counter()
        # Both with the oldest first. A waiting call is told whether it has a slot.
        self._waiting: dict[asyncio.Future[bool], _Sender] = {}
        self._started: dict[asyncio.Timeout, float] = {}
        self._latest_start = 0.0

    async def read(self, context: Context) -> Any:
        """The call's next message, as bytes, or `grpc.aio.EOF`."""
        sender = context.peer(), current_tenant.get()
        await self._take_slot(sender)
        # Never cancelled, or gRPC would not free a message that arrived just then. It ends with
        # the call, and keeps its slot until then.
        reading = asyncio.create_task(self._receive(context))
        reading.add_done_callback(partial(self._end_read, sender))
        started = self._latest_start = asyncio.get_running_loop().time()
        deadline = asyncio.timeout_at(started + MAX_UPLOAD_SECONDS)
        try:
            async with deadline:
                self._started[deadline] = started
                if self._waiting:
                    self._set_deadlines()
                return await asyncio.shield(reading)
        except TimeoutError:
            if deadline.when() != started + MAX_UPLOAD_SECONDS:
                raise Overloaded(_BUSY) from None
            raise TimedOut(f"The message took over {MAX_UPLOAD_SECONDS:g} s to arrive.") from None
        finally:
            del self._started[deadline]

    async def _receive(self, context: Context) -> Any:
        """`await context.read()`, but for its last step, which copies the message twice.

        That step runs off the loop, unless the message came too soon to be large.
        """
        reading, began = context.read(), time.monotonic()
        is_done, outcome = _step(reading)
        while not is_done:
            await asyncio.wait([outcome])
            seconds = min(time.monotonic() - began, self._longest_copy)
            is_done, outcome = await offload(partial(_step, reading), seconds)
        return outcome

    def _end_read(self, sender: _Sender, reading: asyncio.Task[Any]) -> None:
        self._free_slot(sender)
        if not reading.cancelled():
            reading.exception()  # the end of a refused call, which asyncio would log as an error

    async def _take_slot(self, sender: _Sender) -> None:
        if self._held.total() < self._slots and self._is_under_share(sender):
            self._held[sender] += 1
            return
        if len(self._waiting) >= MAX_WAITING_CALLS:
            self._end_wait(next(iter(self._waiting)), has_slot=False)
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = sender
        self._set_deadlines()
        try:
            await asyncio.wait([granted], timeout=MAX_WAIT_SECONDS)
        except asyncio.CancelledError:
            if granted.done() and granted.result():
                self._free_slot(sender)
            raise
        finally:
            if not granted.done():
                self._end_wait(granted, has_slot=False)
        if not granted.result():
            raise Overloaded(_BUSY)

    def _free_slot(self, sender: _Sender) -> None:
        self._held -= Counter([sender])  # which leaves no count of zero behind
        for granted, waiter in reversed(self._waiting.items()):
            if self._is_under_share(waiter):
                self._held[waiter] += 1
                self._end_wait(granted, has_slot=True)
                return

    def _is_under_share(self, sender: _Sender) -> bool:
        return self._held[sender] < self._share

    def _end_wait(self, granted: asyncio.Future[bool], has_slot: bool) -> None:
        del self._waiting[granted]
        granted.set_result(has_slot)
        self._set_deadlines()

    def _set_deadlines(self) -> None:
        waiting = Counter(self._waiting.values())
        wanted = sum(count for sender, count in waiting.items() if self._is_under_share(sender))
        protected = self._slots // 2
        for place, (deadline, started) in enumerate(self._started.items()):
            when = started + MAX_UPLOAD_SECONDS
            if protected <= place < protected + wanted:
                when = min(when, self._latest_start + self._stall_seconds)
            if deadline.when() != when and not deadline.expired():
                deadline.reschedule(when)


def _step(coroutine: Coroutine[Any, Any, Any]) -> tuple[bool, Any]:
    """Whether it is done, and then its result, or else the future that it waits for."""
    try:
        return False, coroutine.send(None)
    except StopIteration as end:
        return True, end.value
