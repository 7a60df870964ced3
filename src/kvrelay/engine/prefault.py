"""Prefaults a CPU pool's memory a little before steps need it.

The kernel maps memory when it is first written. In a virtual machine that can add a tenth to
a prefill, until the pool has been filled once. So an idle worker does it for the next burst.
"""

import asyncio
import ctypes
from pathlib import Path

from kvrelay.engine.memory_pool import KvPool
from kvrelay.process.machine import usable_cores
from kvrelay.scheduler.scheduler import Scheduler

_MAX_TOKENS = 16_384
_MAX_BYTES = 1 << 30
_AHEAD_PER_USED_PAGE = 4  # a worker that has had little to do stays small
_SLICE_BYTES = 2 << 20  # one huge page
_POLL_SECONDS = 0.25
_MADV_POPULATE_WRITE = 23  # since Linux 5.14. It changes no byte, so it is safe beside any write.


class PoolPrefaulter:
    def __init__(self, pool: KvPool, scheduler: Scheduler) -> None:
        self.mapped_bytes = 0  # bytes, from the start of the pool: pages are first used in order
        self._pool = pool
        self._scheduler = scheduler
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    async def run(self) -> None:
        """Until the whole pool is mapped, or the system refuses."""
        while self._pool.raw.is_cpu and self.mapped_bytes < self._pool.raw.numel():
            await asyncio.sleep(_POLL_SECONDS)
            while (
                self._scheduler.is_idle and self.mapped_bytes < self._wanted() and _has_spare_core()
            ):
                size = min(_SLICE_BYTES, self._pool.raw.numel() - self.mapped_bytes)
                start = self._pool.raw.data_ptr() + self.mapped_bytes
                if await asyncio.to_thread(self._madvise, start, size, _MADV_POPULATE_WRITE):
                    return
                self.mapped_bytes += size

    def _wanted(self) -> int:
        pool = self._pool
        used = pool.pages - self._scheduler.cache.counts().free
        limit = min(_MAX_TOKENS // pool.page_size, _MAX_BYTES // pool.page_bytes)
        return min(pool.pages, used + min(limit, _AHEAD_PER_USED_PAGE * used)) * pool.page_bytes


def _has_spare_core() -> bool:
    """The runnable threads that the system counts include this one."""
    try:
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except OSError:
        return False
    return runnable <= usable_cores()
