"""Who waits, who holds pages, and when one becomes the other."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Callable

from kvrelay.cache.names import PageName
from kvrelay.cache.pages import PageCache
from kvrelay.scheduler.batching import SchedulerConfig
from kvrelay.scheduler.paging import Needs, Paging
from kvrelay.scheduler.priority import is_cache_pin, preempted_for, retraction_order
from kvrelay.scheduler.queue import WaitingQueue
from kvrelay.scheduler.sequence import Phase, Sequence

MAX_SEATLESS = 1024  # cache pins beyond --max-running-requests


class Admission:
    """A sequence gets a seat and all its pages, or nothing."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: PageCache,
        paging: Paging,
        retract: Callable[[Sequence], None],
    ) -> None:
        self.waiting = WaitingQueue(config.policy)
        self.active: list[Sequence] = []  # pulling or running; by priority, then oldest first
        self.is_preempting = False  # as soon as the steps in flight are committed
        self._config = config
        self._cache = cache
        self._paging = paging
        self._retract = retract
        self._seatless: set[Sequence] = set()  # active, but never in a step
        # So that no admission has to visit the active ones:
        self._serials = itertools.count()
        self._ranks: dict[Sequence, tuple[float, int]] = {}  # the order of `active`
        # A page for each stream to grow into, or admission would cause retraction.
        self._spare_pages = 0
        self._filler_of: dict[PageName, Sequence] = {}  # of the pages that each lacked at first

    def admit(self) -> list[Sequence]:
        self.is_preempting = False
        if host := self._paging.host:
            host.wanted = 0
        given = self._paging.take_restored()
        given += [pin for pin in list(self.waiting.cache_pins) if self._admit_pin(pin)]
        while self.waiting and self._may_find_seat() and (sequence := self._next_waiting()):
            needs = self._paging.needs(sequence)
            if not (self._seat(sequence, needs) or self._preempt_for(sequence, needs)):
                break  # smaller ones do not slip past, or this one might never fit
            given.append(sequence)

        # A later one may have preempted an earlier one.
        restoring = self._paging.restoring
        admitted = [each for each in dict.fromkeys(given) if each.pages and each not in restoring]
        for sequence in admitted:
            if not sequence.would_rather_pull:
                sequence.phase = Phase.RUNNING
        return admitted

    def unseat(self, sequence: Sequence) -> None:
        del self.active[
            bisect_left(self.active, self._ranks[sequence], key=self._ranks.__getitem__)
        ]
        del self._ranks[sequence]
        self._spare_pages -= sequence.sampling is not None
        for name in sequence.names:
            if self._filler_of.get(name) is sequence:
                del self._filler_of[name]
        self._seatless.discard(sequence)

    @property
    def _free_seats(self) -> int:
        return self._config.max_running - len(self.active) + len(self._seatless)

    def _may_find_seat(self) -> bool:
        return self._free_seats > 0 or self._outranks_any(self.waiting.highest_priority)

    def _outranks_any(self, priority: int) -> bool:
        lowest = next(itertools.filterfalse(is_cache_pin, reversed(self.active)), None)
        return lowest is not None and lowest.priority < priority

    def _next_waiting(self) -> Sequence | None:
        """The best waiting sequence, passing over those that have something else to wait for."""
        size, counts, paging = self._config.page_size, self._cache.counts(), self._paging
        for sequence in self.waiting.in_order(paging.known):
            known = paging.known(sequence)
            lacks_a_page = known < paging.reusable(sequence)
            filler = self._filler_of.get(sequence.names[known]) if lacks_a_page else None
            is_coming = filler is not None and filler.filled // size == known
            # A quarantine lasts as long as a peer stays frozen, and must not hold up the queue.
            can_fit = len(sequence.tokens) <= (counts.total - counts.quarantined) * size
            if can_fit and not is_coming:
                return sequence
        return None

    def _admit_pin(self, pin: Sequence) -> bool:
        needs = self._paging.needs(pin)
        if needs.fresh > len(needs.restorable) or len(self._seatless) == MAX_SEATLESS:
            return self._seat(pin, needs)
        if not self._activate(pin, needs, self._spare_pages if needs.fresh else 0):
            return False
        self._seatless.add(pin)
        return True

    def _seat(self, sequence: Sequence, needs: Needs) -> bool:
        return self._free_seats > 0 and self._activate(sequence, needs, self._spare_pages)

    def _preempt_for(self, sequence: Sequence, needs: Needs) -> bool:
        if not self._outranks_any(sequence.priority):
            return False
        seats = 1 - self._free_seats
        pages = self._cache.shortfall(needs.matched, needs.fresh + self._spare_pages)
        victims = preempted_for(
            sequence.priority, self.active, self._cache, needs.matched, seats=seats, pages=pages
        )
        self.is_preempting = any(victim.steps_in_flight for victim in victims)
        if self.is_preempting or not victims:
            return False
        for victim in victims:
            self._retract(victim)
        return self._seat(sequence, self._paging.needs(sequence))

    def _activate(self, sequence: Sequence, needs: Needs, spare: int) -> bool:
        if not self._paging.hold(sequence, needs, spare):
            return False
        sequence.phase = Phase.PULLING  # and so in no step, at least until its pages are back
        self.waiting.take(sequence)
        self._ranks[sequence] = retraction_order(sequence), next(self._serials)
        insort(self.active, sequence, key=self._ranks.__getitem__)
        self._spare_pages += sequence.sampling is not None
        lacking = sequence.names[sequence.filled // self._config.page_size :]
        self._filler_of |= dict.fromkeys(lacking, sequence)
        return True
