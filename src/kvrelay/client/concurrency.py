"""Runs a bounded number of calls at once. The first failure cancels the rest."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from typing import Protocol, TypeVar

from kvrelay.errors import InvalidRequest

DEFAULT_CONCURRENCY = 64

Item = TypeVar("Item")
Result = TypeVar("Result")


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class _Batch:
    """A thread cannot be interrupted, but the call that it waits on can be cancelled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: weakref.WeakSet[Cancellable] = weakref.WeakSet()
        self._cancelled = False

    def add(self, member: Cancellable) -> None:
        with self._lock:
            self._members.add(member)
            if self._cancelled:
                member.cancel()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for member in self._members:
                member.cancel()


_batch_of_thread: ContextVar[_Batch | None] = ContextVar("batch", default=None)


def cancel_with_batch(member: Cancellable) -> None:
    """If this thread works for `map_in_threads`, cancel `member` when that fails."""
    if batch := _batch_of_thread.get():
        batch.add(member)


def map_in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], concurrency: int
) -> list[Result]:
    _check(concurrency)
    batch = _Batch()
    cancel_with_batch(batch)
    with ThreadPoolExecutor(concurrency, "kvrelay", _batch_of_thread.set, (batch,)) as threads:
        try:
            futures = [threads.submit(work, item) for item in items]
            for future in as_completed(futures):
                future.result()
        except BaseException:  # Ctrl-C too
            threads.shutdown(wait=False, cancel_futures=True)
            batch.cancel()
            raise
    return [future.result() for future in futures]


async def map_in_tasks(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item], concurrency: int
) -> list[Result]:
    _check(concurrency)
    waiting = enumerate(items)
    results: dict[int, Result] = {}

    async def take_turns() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(concurrency, len(items))):
                tasks.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [results[index] for index in range(len(items))]


def _check(concurrency: int) -> None:
    if concurrency < 1:
        raise InvalidRequest("At least one call must be allowed to run at a time.", "concurrency")
