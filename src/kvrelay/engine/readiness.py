"""Keeps a sequence out of steps while its grammar, its logit processor or its client is behind."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from kvrelay.core.clock import Clock
from kvrelay.errors import RequestError
from kvrelay.sampling.logits_processor import LogitsProcessor
from kvrelay.scheduler.sequence import NO_LIMIT, Sequence

log = logging.getLogger(__name__)

# To miss a step costs a sequence the whole of it, so the next waits briefly for the masks: half as
# long as the last step took, within these bounds. If all its sequences need them, it waits longest.
MIN_GRACE_SECONDS = 0.003
MAX_GRACE_SECONDS = 0.025


class Readiness:
    """Sets the `row_limit` of such sequences. A step never draws more for one than is known."""

    def __init__(
        self, clock: Clock, wake: Callable[[], None], fail: Callable[[Sequence, RequestError], None]
    ) -> None:
        self.processors: dict[Sequence, LogitsProcessor] = {}  # active ones that can be late
        self._clock = clock
        self._wake = wake
        self._fail = fail
        self._preparing: dict[Sequence, asyncio.Task[None]] = {}
        self._awaited: set[Sequence] = set()
        self._paused: set[Sequence] = set()
        self._grace: object | None = None  # identifies the grace period under way

    @property
    def delays_next_step(self) -> bool:
        """Also while one has a draw in flight: a step scheduled now would have to leave it out."""
        return bool(self._awaited) or any(
            each.num_scheduled >= len(each.tokens) for each in self.processors
        )

    def admitted(self, sequence: Sequence) -> None:
        processor = sequence.logits_processor
        if isinstance(processor, LogitsProcessor) and processor.can_be_late:
            self.processors[sequence] = processor
            self._refresh(sequence)

    def after_step(self, sequence: Sequence, step_seconds: float, running: int) -> None:
        """A step in which it had draws has been committed."""
        self._refresh(sequence)
        if sequence in self._preparing:
            self._awaited.add(sequence)
            if not self._grace:
                seconds = MAX_GRACE_SECONDS
                if running > len(self.processors):
                    seconds = min(seconds, max(step_seconds / 2, MIN_GRACE_SECONDS))
                self._grace = object()
                self._clock.call_later(seconds, partial(self._expire, self._grace))

    def pause(self, sequence: Sequence) -> None:
        self._paused.add(sequence)
        sequence.row_limit = max(sequence.num_scheduled, sequence.prefix_length)

    def resume(self, sequence: Sequence) -> None:
        self._paused.discard(sequence)
        if sequence in self.processors:
            self._limit_rows(sequence)
        else:  # if it has a processor but no pages, its admission sets the limit again
            sequence.row_limit = NO_LIMIT
        self._wake()

    def forget(self, sequence: Sequence) -> None:
        self._paused.discard(sequence)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """It has ended, or has lost its pages."""
        if logits_processor := self.processors.pop(sequence, None):
            if task := self._preparing.pop(sequence, None):
                task.cancel()
            logits_processor.release()
            self._stop_awaiting(sequence)

    def _refresh(self, sequence: Sequence) -> None:
        if sequence not in self._preparing and not self.processors[sequence].is_ready:
            self._preparing[sequence] = asyncio.create_task(self._prepare(sequence))
        self._limit_rows(sequence)

    def _limit_rows(self, sequence: Sequence) -> None:
        is_held = sequence in self._preparing or sequence in self._paused
        sequence.row_limit = len(sequence.tokens) - is_held

    async def _prepare(self, sequence: Sequence) -> None:
        try:
            await self.processors[sequence].get_ready()
        except RequestError as error:
            self._fail(sequence, error)
        except Exception:
            log.exception("A request's grammar could not be applied.")
            self._fail(sequence, RequestError("Internal error. The worker's log has the details."))
        else:
            del self._preparing[sequence]
            self._limit_rows(sequence)
            self._stop_awaiting(sequence)

    def _stop_awaiting(self, sequence: Sequence) -> None:
        self._awaited.discard(sequence)
        if not self._awaited:
            self._end_grace()

    def _expire(self, grace: object) -> None:
        if grace is self._grace:
            self._end_grace()

    def _end_grace(self) -> None:
        self._grace = None
        self._awaited.clear()
        self._wake()
