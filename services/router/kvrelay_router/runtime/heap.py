"""Defers full garbage collections while large requests run, and trims the heap afterwards."""

import asyncio
import ctypes
import gc
import time
from collections.abc import Callable

CROWDED_BYTES = 32 * 2**20  # held for callers
_UNCROWDED_BYTES = 8 * 2**20
_YOUNG_COLLECTION_SECONDS = 0.1
_FULL_COLLECTION_SECONDS = 300.0
_TRIM_DELAY_SECONDS = 1.0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_BYTES = 4 * 2**20
_MMAP_BYTES = 2**20

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "gnu_get_libc_version")


class Heap:
    """With another C library than glibc, it only steers Python's collector."""

    def __init__(self, held_bytes: Callable[[], int]) -> None:
        self._held_bytes = held_bytes
        self._collecting: asyncio.Task[None] | None = None
        self._trimming: asyncio.Task[None] | None = None
        if _is_glibc:  # left alone, it raises both to fit the largest block so far, up to 32 MiB
            _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
            _libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)

    def note_growth(self) -> None:
        if self._collecting is None and self._held_bytes() > CROWDED_BYTES:
            self._collecting = asyncio.create_task(self._collect_while_crowded())

    def trim_soon(self) -> None:
        """Hands back the free pages that lie between blocks in use, in every thread's arena."""
        if _is_glibc and self._trimming is None:
            self._trimming = asyncio.create_task(self._trim())

    async def _collect_while_crowded(self) -> None:
        """A full collection would walk every object of every request, with all streams paused.

        It would find next to nothing, since requests hold no cycles. So it waits for them to end.
        """
        gc.disable()
        try:
            deadline = time.monotonic() + _FULL_COLLECTION_SECONDS
            while self._held_bytes() > _UNCROWDED_BYTES and time.monotonic() < deadline:
                gc.collect(0)
                await asyncio.sleep(_YOUNG_COLLECTION_SECONDS)
            gc.collect()  # also empties Python's free lists, which pin whole arenas
        finally:
            gc.enable()
            self._collecting = None
        self.trim_soon()

    async def _trim(self) -> None:
        await asyncio.sleep(_TRIM_DELAY_SECONDS)
        self._trimming = None
        await asyncio.to_thread(_libc.malloc_trim, 0)  # which does not hold the GIL
