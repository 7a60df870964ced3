"""Runs many streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

Item = TypeVar("Item")


async def interleave(
    streams: Sequence[AsyncGenerator[Item, None]], at_once: int
) -> AsyncGenerator[Item, None]:
    """Every stream's items as they come. Streams start in order, at most `at_once` at a time.

    They wait for a slow reader. A failure of one, or closing the result, closes them all.
    """
    unstarted = iter(streams)
    arrivals: asyncio.Queue[Item | Exception | None] = asyncio.Queue()  # None: a pump has ended
    # Not the queue's own bound, which a failure must not wait for.
    capacity = asyncio.Semaphore(at_once)

    def stop_pumps() -> None:
        while unstopped:  # once each, or a stream would be interrupted as it cleans up
            unstopped.pop().cancel()

    async def pump() -> None:
        try:
            for stream in unstarted:
                async with aclosing(stream):
                    async for item in stream:
                        await capacity.acquire()
                        arrivals.put_nowait(item)
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)
            stop_pumps()

    pumps = [asyncio.create_task(pump()) for _ in range(min(at_once, len(streams)))]
    unstopped = pumps[::-1]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                capacity.release()
                yield arrival
    finally:
        stop_pumps()
        await asyncio.wait(pumps)
