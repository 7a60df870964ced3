"""The one place where work that a caller sizes runs, off the event loop.

The loop gives up the GIL at every socket call, and waits to get it back from each thread that is
running Python. So there are few threads: one for each size of work, so that a job waits only behind
others of about its own size.

A thread is no help while one C call holds the GIL. Keep each such call to tens of milliseconds, and
call `yield_gil` between them.
"""

import asyncio
import contextvars
import sys
import threading
import time
import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

INLINE_SECONDS = 0.002
LANE_SECONDS = (0.03, 0.3)  # the longest job of each lane (a thread pool) but the last

_LANES = [ThreadPoolExecutor(1, "offload") for _ in range(len(LANE_SECONDS) + 1)]
_LANES_WITHOUT_GIL = [ThreadPoolExecutor(2, "offload") for _ in range(len(LANE_SECONDS) + 1)]
_SWITCH_SECONDS = 0.0005  # Python's own 5 ms, at each socket call, would slow every stream
_SLICE_SECONDS = 0.01
_REST_SHARE = 0.2
_MAX_REST_SECONDS = 0.02

Result = TypeVar("Result")


class _Thread(threading.local):
    rested_at: float | None = None  # in its CPU time; None outside a lane


class _SwitchInterval:
    """Short only while a job runs: otherwise gRPC's thread would keep interrupting the loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = 0
        self._usual = sys.getswitchinterval()

    @contextmanager
    def shortened(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._jobs += change
            sys.setswitchinterval(_SWITCH_SECONDS if self._jobs else self._usual)


_thread = _Thread()
_switch_interval = _SwitchInterval()


async def offload(work: Callable[[], Result], seconds: float, *, holds_gil: bool = True) -> Result:
    """Runs `work`, which computes and never waits. `seconds` is a rough guess at its CPU time.

    Work of up to `INLINE_SECONDS` runs at once, on the loop. Work that leaves the GIL for most
    of its time, as tokenizing and hashing do, has lanes of its own.
    """
    if seconds <= INLINE_SECONDS:
        return work()
    lane = (_LANES if holds_gil else _LANES_WITHOUT_GIL)[bisect_left(LANE_SECONDS, seconds)]
    job = [work]
    try:
        return await asyncio.wrap_future(lane.submit(contextvars.copy_context().run, _run, job))
    finally:
        job.clear()  # a cancelled job stays in the lane's queue, and must not keep its request


def yield_gil() -> None:
    """Between two slices of offloaded work: leaves the GIL to the loop for a few of its passes."""
    if _thread.rested_at is None:
        return
    worked = time.thread_time() - _thread.rested_at
    if worked >= _SLICE_SECONDS:
        time.sleep(min(worked * _REST_SHARE, _MAX_REST_SECONDS))
        _thread.rested_at = time.thread_time()


def _run(job: list[Callable[[], Result]]) -> Result:
    if _thread.rested_at is None:
        _thread.rested_at = time.thread_time()
    yield_gil()
    with _switch_interval.shortened():
        try:
            return job.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or they live until the next collection
            raise
