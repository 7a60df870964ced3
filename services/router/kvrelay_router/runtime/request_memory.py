"""Two bounds on what a router holds for its callers, over HTTP and gRPC together.

One is on requests: a body while it arrives, and what it is parsed and tokenized into. The other is
on the results that come in and have yet to be sent. They are separate, so that new requests cannot
take the memory that running ones need to finish.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from kvrelay.config.settings import RouterSettings
from kvrelay.errors import Overloaded, TooLarge
from kvrelay_router.core.request import MAX_BODY_BYTES
from kvrelay_router.runtime.heap import Heap

# This much of each call is never refused. The limit on the number of requests bounds its sum.
UNCOUNTED_BYTES = 16 * 2**10
# Larger calls leave an eighth of the memory free, so that they cannot keep ordinary ones out.
ORDINARY_CALL_BYTES = 2**20
_LARGEST_BODIES_OF_FILES = 4


class ParsedCost(NamedTuple):
    """What a body will take, as estimated before it is parsed."""

    bytes: int
    seconds: float  # to parse it, and again to check it


class MemoryBudget:
    def __init__(self, max_bytes: int, what: str, flag: str) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self._what = what
        self._flag = flag

    def take(self, count: int, call_total: int) -> None:
        """A negative `count` releases. `call_total` is what the call then holds."""
        limit = self.max_bytes * 7 // 8 if call_total > ORDINARY_CALL_BYTES else self.max_bytes
        if count > 0 and call_total > limit:
            raise TooLarge(f"The request needs over {limit} bytes of memory ({self._flag}).")
        if count > 0 and self.held_bytes + count > limit:
            raise Overloaded(
                f"The router holds too many large {self._what} ({self._flag}). Try again later."
            )
        self.held_bytes += count


class RequestMemory:
    def __init__(self, settings: RouterSettings, max_body_bytes: int) -> None:
        for_files = _LARGEST_BODIES_OF_FILES * (max_body_bytes - MAX_BODY_BYTES)
        for_requests = settings.request_memory_mb * 2**20 + for_files
        self.requests = MemoryBudget(for_requests, "requests", "--request-memory-mb")
        self.results = MemoryBudget(
            settings.result_memory_mb * 2**20, "results", "--result-memory-mb"
        )
        self.heap = Heap(lambda: self.requests.held_bytes + self.results.held_bytes)

    @contextmanager
    def call(self) -> Iterator[None]:
        """The functions of this module count for the call, in this task and those it starts."""
        call = _Call(self)
        token = _current.set(call)
        try:
            yield
        finally:
            _current.reset(token)
            call.request.end()
            call.results.end()
            if call.request.was_large or call.results.was_large:
                self.heap.trim_soon()


class _Reservation:
    """One call's part of a budget."""

    def __init__(self, budget: MemoryBudget, heap: Heap) -> None:
        self.was_large = False
        self._heap = heap
        self._budget = budget
        self._bytes = -UNCOUNTED_BYTES
        self._has_ended = False

    def change(self, count: int) -> None:
        if self._has_ended:  # a cancelled task of the call may outlive it
            return
        total = self._bytes + count
        if total > 0 or self._bytes > 0:
            self.was_large |= total > ORDINARY_CALL_BYTES
            self._budget.take(max(total, 0) - max(self._bytes, 0), total)
            self._heap.note_growth()
        self._bytes = total

    def end(self) -> None:
        self.change(-self._bytes)
        self._has_ended = True


class _Call:
    def __init__(self, memory: RequestMemory) -> None:
        self.reading_seconds = 0.0
        self.request = _Reservation(memory.requests, memory.heap)
        self.results = _Reservation(memory.results, memory.heap)


_current: ContextVar[_Call | None] = ContextVar("call", default=None)


def hold(count: int) -> None:
    """Counts bytes until the current call ends, or refuses it. Only on the event loop."""
    if call := _current.get():
        call.request.change(count)


def hold_results(count: int) -> None:
    """As `hold`, for the results that grow while the call runs."""
    if call := _current.get():
        call.results.change(count)


def token_bytes(logprobs: int = 0, hidden_size: int = 0) -> int:
    """About what a `SampledToken` takes, with so many further logprobs and a state so wide."""
    return 160 + (100 + 8 * logprobs if logprobs else 0) + 4 * hidden_size


def hold_parsed(cost: ParsedCost, raw_bytes: int) -> None:
    """Counts what the body is about to be parsed into, in the place of its `raw_bytes`.

    Few bodies are ever in both forms at once: one in each lane of `offload`.
    """
    if call := _current.get():
        call.request.change(max(cost.bytes - raw_bytes, 0))
        call.reading_seconds = cost.seconds


def reading_seconds() -> float:
    """For `offload`: a guess at the time of one pass over the current call's parsed body."""
    call = _current.get()
    return call.reading_seconds if call else 0.0


def release_frames(error: BaseException | None) -> None:
    """An exception in a cycle would keep its request in memory, uncounted, until a collection."""
    while error:
        error.__traceback__ = None
        error = error.__context__
