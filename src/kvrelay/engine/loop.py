"""The step loop. It runs on the event loop and only keeps books; the runner's thread computes."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from kvrelay.cache.host_tier import Copy, HostTier
from kvrelay.engine.limits import EngineLimits
from kvrelay.engine.runner import Runner
from kvrelay.errors import Overloaded, RequestError
from kvrelay.sampling.params import SampledToken
from kvrelay.sampling.shaping import Shaper
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Step

_STALL_SECONDS = 120  # with no layer finished; the first step on a GPU also compiles its kernels
MAX_RESUMED = 4096  # waiting beyond --max-queued-requests: the streams of several dead workers

Copier = Callable[[Copy], Coroutine[Any, Any, None]]


class Observer:
    """Follows one sequence. Called on the event loop, so it must not block."""

    def admitted(self) -> None:
        """It has its pages, for the first time or again. If it is pulling, the pull may start."""

    def retracted(self) -> None:
        """It has lost its pages to others. A pull into them must stop, and it may be ended."""

    def filled(self) -> None:
        """A step that sampled nothing for it has completed more of its KV."""

    def sampled(self, tokens: list[SampledToken]) -> None:
        """A step's tokens. If they are its last, the sequence has ended and has a `finish`."""

    def failed(self, error: RequestError) -> None:
        """The engine has ended it."""


@dataclass
class EngineCounters:
    steps: int = 0
    prompt_rows: int = 0
    decode_rows: int = 0
    busy_seconds: float = 0.0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class StepLoop:
    """With `overlap`, the next step is planned and launched while one is still running.

    Code that changes `scheduler` directly calls `wake` afterwards.
    """

    def __init__(
        self, scheduler: Scheduler, runner: Runner, limits: EngineLimits, overlap: bool
    ) -> None:
        self.scheduler = scheduler
        self.limits = limits
        self.counters = EngineCounters()
        self.before_planning: Callable[[], None] = lambda: None
        self._runner = runner
        self._depth = 2 if overlap else 1
        self._in_flight: deque[tuple[Step, Future[list[SampledToken]]]] = deque()
        self._copier: Copier | None = None
        self._copying: dict[Copy, asyncio.Task[None]] = {}
        self._busy_since = 0.0
        self._observers: dict[Sequence, Observer] = {}
        self._woken = asyncio.Event()
        scheduler.on_retract = lambda sequence: self._observers[sequence].retracted()

    @property
    def is_stalled(self) -> bool:
        last_sign = max(self._runner.last_progress, self._busy_since)
        return bool(self._in_flight) and time.monotonic() - last_sign > _STALL_SECONDS

    def sequences(self) -> list[Sequence]:
        """All that it still works for: those not yet ended, and those in a step in flight."""
        return [*self._observers, *(each for step, _ in self._in_flight for each in step.sequences)]

    def add_host_tier(self, slots: int, most_per_save: int, copier: Copier) -> None:
        self.scheduler.paging.host = HostTier(self.scheduler.cache, slots, most_per_save)
        self._copier = copier

    def submit(self, sequence: Sequence, observer: Observer) -> None:
        self.limits.check(sequence)
        displaced = self._displaced_by(sequence)
        self.scheduler.submit(sequence)
        self._observers[sequence] = observer
        self.wake()
        if displaced:
            self.fail(displaced, Overloaded(f"{self._queue_is_full} One of higher priority came."))

    def end(self, sequence: Sequence) -> None:
        """Stop a sequence at any stage. Its observer hears no more."""
        self._observers.pop(sequence, None)
        self.scheduler.end(sequence)
        self.wake()

    def fail(self, sequence: Sequence, error: RequestError) -> None:
        observer = self._observers[sequence]
        self.end(sequence)
        observer.failed(error)

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Until cancelled. A failed step or copy is raised: the KV can no longer be trusted."""
        while True:
            await self._woken.wait()
            self._woken.clear()
            while self._in_flight and self._in_flight[0][1].done():
                step, result = self._in_flight.popleft()
                self._commit(step, result.result())
            self._finish_copies()
            self._launch_steps()
            self._launch_copies()

    @property
    def _queue_is_full(self) -> str:
        return f"{self.limits.max_queued} requests are waiting (--max-queued-requests)."

    def _displaced_by(self, sequence: Sequence) -> Sequence | None:
        """Who must leave the queue to make room. Raises if that is the newcomer itself."""
        waiting = self.scheduler.waiting
        if len(waiting) < self.limits.max_queued + MAX_RESUMED * sequence.is_resumed:
            return None
        lowest = waiting.lowest
        if sequence.is_resumed or lowest is None or lowest.priority >= sequence.priority:
            raise Overloaded(self._queue_is_full)
        return lowest

    def _launch_steps(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            for sequence in self.scheduler.admit():
                if observer := self._observers.get(sequence):  # an earlier one may have ended it
                    observer.admitted()
            self.before_planning()
            if len(self._in_flight) == self._depth:
                return
            retractions = self.scheduler.retractions
            if step := self.scheduler.plan():
                if not self._in_flight:
                    self._busy_since = time.monotonic()
                result = self._runner.launch(step)
                result.add_done_callback(lambda _: loop.call_soon_threadsafe(self.wake))
                self._in_flight.append((step, result))
            elif self.scheduler.retractions == retractions:
                return

    def _launch_copies(self) -> None:
        if (host := self.scheduler.paging.host) and self._copier:
            for copy in host.take_copies():
                self._copying[copy] = task = asyncio.create_task(self._copier(copy))
                task.add_done_callback(lambda _: self.wake())

    def _finish_copies(self) -> None:
        if host := self.scheduler.paging.host:
            for copy in [copy for copy, task in self._copying.items() if task.done()]:
                self._copying.pop(copy).result()
                host.finish(copy)

    def _commit(self, step: Step, tokens: list[SampledToken]) -> None:
        taken = self.scheduler.commit(step, [token.id for token in tokens])
        self._count(step, taken)
        has_nan = math.isnan(sum([token.logprob for token in tokens]))
        for sequence, first, count in zip(step.sequences, step.draw_starts, taken, strict=False):
            observer, new = self._observers.get(sequence), tokens[first : first + count]
            if observer is None:
                continue
            if not new:
                observer.filled()
            elif (has_nan or sequence.shaper) and (error := _fault(sequence, new)):
                self.fail(sequence, error)
            else:
                if sequence.finish:
                    del self._observers[sequence]
                observer.sampled(new)

    def _count(self, step: Step, taken: list[int]) -> None:
        counters, now = self.counters, time.monotonic()
        sampling_rows = len(step.draws) - step.scored_rows
        counters.steps += 1
        counters.decode_rows += sampling_rows
        counters.prompt_rows += len(step.tokens) - sampling_rows
        counters.busy_seconds += now - self._busy_since
        self._busy_since = now
        for index in step.drafted:
            counters.draft_tokens += step.draw_starts[index + 1] - step.draw_starts[index] - 1
            counters.accepted_draft_tokens += max(0, taken[index] - 1)


def _fault(sequence: Sequence, tokens: list[SampledToken]) -> RequestError | None:
    shaper = sequence.shaper
    if isinstance(shaper, Shaper) and shaper.error and shaper.error_position < len(sequence.tokens):
        return shaper.error
    if any(math.isnan(token.logprob) for token in tokens):
        return RequestError("The logits are NaN, or the request rules out every token.")
    return None
