"""Runs many calls at once, in threads or in tasks, and retries those that find the server full."""

import asyncio
import random
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from kvrelay.errors import Aborted, InvalidRequest, Overloaded, RequestError

DEFAULT_CONCURRENCY = 64

_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 2.0

Item = TypeVar("Item")
Result = TypeVar("Result")


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class _CancelScope:
    """A thread cannot be interrupted, but the call that it waits on can be cancelled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: weakref.WeakSet[Cancellable] = weakref.WeakSet()
        self.cancelled = threading.Event()

    def add(self, member: Cancellable) -> None:
        with self._lock:
            self._members.add(member)
            if self.cancelled.is_set():
                member.cancel()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled.set()
            for member in self._members:
                member.cancel()


# Set in the threads of `map_in_threads`.
_current_scope: ContextVar[_CancelScope | None] = ContextVar("cancel_scope", default=None)


def cancel_with_batch(member: Cancellable) -> None:
    """If this thread belongs to `map_in_threads`, cancels `member` when that fails."""
    if scope := _current_scope.get():
        scope.add(member)


def map_in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], concurrency: int
) -> list[Result]:
    """The first failure cancels the other items."""
    _check_concurrency(concurrency)
    scope = _CancelScope()
    cancel_with_batch(scope)
    with ThreadPoolExecutor(concurrency, "kvrelay", _current_scope.set, (scope,)) as threads:
        try:
            futures = [threads.submit(work, item) for item in items]
            for future in as_completed(futures):
                future.result()
        except BaseException:  # Ctrl-C too
            threads.shutdown(wait=False, cancel_futures=True)
            scope.cancel()
            raise
    return [future.result() for future in futures]


def run_in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], concurrency: int, noun: str
) -> list[Result]:
    """Runs every item, even if some fail. An error calls an item `noun`, such as "Prompt"."""

    def outcome_of(item: Item) -> Result | Exception:
        try:
            return work(item)
        except Exception as error:
            return error

    return _results(map_in_threads(outcome_of, items, concurrency), noun)


async def run_in_tasks(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item], concurrency: int, noun: str
) -> list[Result]:
    """`run_in_threads` for asyncio."""
    _check_concurrency(concurrency)
    waiting = enumerate(items)
    outcomes: dict[int, Result | Exception] = {}

    async def run_waiting() -> None:
        for index, item in waiting:
            try:
                outcomes[index] = await work(item)
            except Exception as error:
                outcomes[index] = error

    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(concurrency, len(items))):
            tasks.create_task(run_waiting())
    return _results([outcomes[index] for index in range(len(items))], noun)


def _check_concurrency(concurrency: int) -> None:
    if concurrency < 1:
        raise InvalidRequest("At least one call must be allowed to run at a time.", "concurrency")


def _results(outcomes: list[Result | Exception], noun: str) -> list[Result]:
    """Raises the first failure, in its own class so that callers' `except` clauses match."""
    failures = {index: each for index, each in enumerate(outcomes) if isinstance(each, Exception)}
    if not failures:
        return [each for each in outcomes if not isinstance(each, Exception)]
    index = min(failures)
    error: Any = failures[index]
    if isinstance(error, RequestError):
        error.message = f"{noun} {index}: {error.message}"
        error.args = (error.message,)
    error.batch_index, error.batch_results = index, outcomes  # on a program's own exception too
    error.add_note(
        f"{len(failures)} of {len(outcomes)} failed, first {noun.lower()} {index}. "
        "This error's batch_results has the result or the error of each."
    )
    raise error


class _Backoff:
    def __init__(self, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        self._pause = _FIRST_PAUSE_SECONDS

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def next_pause(self, refusal: Overloaded) -> float:
        """Raises `refusal` if too little time is left for another try."""
        pause = self._pause * random.uniform(0.5, 1)
        self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
        if 2 * pause > self.seconds_left:
            raise refusal
        return pause


def retry_in_batch(call: Callable[[float], Result], timeout: float) -> Result:
    """In a batch's thread, repeats `call(seconds left)` while the server's queues are full."""
    scope = _current_scope.get()
    if scope is None:
        return call(timeout)
    backoff = _Backoff(timeout)
    while True:
        try:
            return call(backoff.seconds_left)
        except Overloaded as refusal:
            if scope.cancelled.wait(backoff.next_pause(refusal)):
                raise Aborted("The call was cancelled with its batch.") from None


async def retry_in_task(call: Callable[[float], Awaitable[Result]], timeout: float) -> Result:
    backoff = _Backoff(timeout)
    while True:
        try:
            return await call(backoff.seconds_left)
        except Overloaded as refusal:
            await asyncio.sleep(backoff.next_pause(refusal))
