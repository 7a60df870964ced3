"""Moves sequences from the waiting queue to the running batch, preempting lower priorities."""

import itertools
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable

from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.kv_cache.page_hash import PageHash
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.kv_manager import KvCacheManager, PageNeeds
from kvrelay.scheduler.queue import WaitingQueue
from kvrelay.scheduler.resume_points import waits_for
from kvrelay.scheduler.sequence import Kind, Phase, Sequence

MAX_SLOTLESS_PINS = 1024  # cache pins beyond --max-running-requests
# One call of `admit` stops after this many: each costs the event loop time, even a shared one.
MAX_ADMITTED_PAGES = 8192


class Admitter:
    """A sequence gets a running slot and all its pages, or nothing."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: PageCache,
        kv_manager: KvCacheManager,
        retract: Callable[[Sequence], None],
    ) -> None:
        self.waiting = WaitingQueue(config.policy)
        # Pulling or running: by precedence, then oldest first. The last is retracted first.
        self.active: list[Sequence] = []
        self.is_preempting = False  # it will retract as soon as the steps in flight are committed
        self._config = config
        self._cache = cache
        self._kv_manager = kv_manager
        self._retract = retract
        self._slotless_pins: set[Sequence] = set()  # active, but never in a step
        # The rest is kept up to date, so that no admission has to visit the active sequences.
        self._serials = itertools.count()
        self._sort_keys: dict[Sequence, tuple[float, int]] = {}
        # A block for each generating sequence to grow into, or admission would cause retraction.
        self._spare_pages = 0
        self._block_pages = 1 + config.groups.window_width
        self._producer_of: dict[PageHash, Sequence] = {}  # who will compute an uncached page

    def admit(self) -> list[Sequence]:
        kv_manager, self.is_preempting = self._kv_manager, False
        if kv_manager.host:
            kv_manager.host.wanted = 0
        given = kv_manager.take_restored()
        given += [pin for pin in list(self.waiting.cache_pins) if self._admit_pin(pin)]
        pages = 0
        while self.waiting and self._may_find_slot() and (sequence := self._next_waiting()):
            needs = kv_manager.needs(sequence)
            if not (self._take_slot(sequence, needs) or self._preempt_for(sequence, needs)):
                break  # smaller ones do not slip past, or this one might never fit
            given.append(sequence)
            if (pages := pages + len(needs.matched) + needs.fresh) >= MAX_ADMITTED_PAGES:
                break

        # A later one may have preempted an earlier one.
        restoring = kv_manager.restoring
        admitted = [each for each in dict.fromkeys(given) if each.pages and each not in restoring]
        for sequence in admitted:
            if not sequence.should_pull:
                sequence.phase = Phase.RUNNING
        return admitted

    def promote(self, sequence: Sequence) -> None:
        """A surplus sequence becomes a regular one, and keeps its age."""
        if sequence.phase is Phase.WAITING:
            self.waiting.promote(sequence)
        else:
            serial = self._remove_active(sequence)
            sequence.is_surplus = False
            self._insert_active(sequence, serial)

    def deactivate(self, sequence: Sequence) -> None:
        """Free its running slot. Its pages are the caller's to free."""
        self._remove_active(sequence)
        self._spare_pages -= self._block_pages * (sequence.kind is Kind.GENERATE)
        for page_hash in sequence.page_hashes:
            if self._producer_of.get(page_hash) is sequence:
                del self._producer_of[page_hash]
        self._slotless_pins.discard(sequence)

    @property
    def _free_slots(self) -> int:
        return self._config.max_running - len(self.active) + len(self._slotless_pins)

    def _may_find_slot(self) -> bool:
        return self._free_slots > 0 or self._outranks_any(self.waiting.highest_precedence)

    def _outranks_any(self, precedence: int) -> bool:
        for sequence in reversed(self.active):
            if sequence.kind is not Kind.CACHE_PIN:
                return sequence.precedence < precedence
        return False

    def _next_waiting(self) -> Sequence | None:
        """The best waiting sequence, skipping those that have something else to wait for."""
        counts = self._cache.counts()
        # A quarantine lasts as long as a peer stays frozen, and must not hold up the queue.
        usable = counts.total - counts.quarantined
        for sequence in self.waiting.in_order(self._kv_manager.cached_pages):
            can_fit = self._config.peak_pages(len(sequence.tokens)) <= usable
            if can_fit and not self._hit_is_coming(sequence):
                return sequence
        return None

    def _hit_is_coming(self, sequence: Sequence) -> bool:
        """If a running sequence is about to compute its next page, it waits for that cache hit,
        unless the page ends with a row that waits for the other's grammar or client."""
        size, hashes, kv_manager = self._config.page_size, sequence.page_hashes, self._kv_manager
        hit, reusable = kv_manager.cached_pages(sequence), kv_manager.reusable_pages(sequence)
        other = self._producer_of.get(hashes[hit]) if hit < reusable else None
        if sequence.tail is None:
            return other is not None and other.num_computed // size == hit < other.row_limit // size
        if other is None and hit:  # those pages are cached, but their tail may yet be to come
            other = self._producer_of.get(hashes[hit - 1])
        return other is not None and waits_for(sequence, other, reusable, self._config)

    def _admit_pin(self, pin: Sequence) -> bool:
        """It needs a running slot only if some of its pages are gone, and must be computed."""
        needs = self._kv_manager.needs(pin)
        if needs.fresh > len(needs.restorable) or len(self._slotless_pins) == MAX_SLOTLESS_PINS:
            return self._take_slot(pin, needs)
        if not self._activate(pin, needs, self._spare_pages if needs.fresh else 0):
            return False
        self._slotless_pins.add(pin)
        return True

    def _take_slot(self, sequence: Sequence, needs: PageNeeds) -> bool:
        return self._free_slots > 0 and self._activate(sequence, needs, self._spare_pages)

    def _preempt_for(self, sequence: Sequence, needs: PageNeeds) -> bool:
        if not self._outranks_any(sequence.precedence):
            return False
        victims = self._choose_victims(sequence.precedence, needs)
        self.is_preempting = any(victim.steps_in_flight for victim in victims)
        if self.is_preempting or not victims:
            return False
        for victim in victims:
            self._retract(victim)
        return self._take_slot(sequence, self._kv_manager.needs(sequence))

    def _choose_victims(self, precedence: int, needs: PageNeeds) -> list[Sequence]:
        """The lowest sequences to retract so that `needs` fit, or none if even all would not do.

        Only generating sequences count: the others end soon, and a peer may be reading their pages.
        """
        cache, slots = self._cache, 1 - self._free_slots
        pages = cache.shortfall(needs.matched, needs.fresh + self._spare_pages)
        if slots <= 0 and pages <= 0:
            return []
        lower = [
            each
            for each in reversed(self.active)
            if each.kind is Kind.GENERATE and each.precedence < precedence
        ]
        held, spare = [each.held_pages() for each in lower], self._block_pages
        if len(lower) < slots or sum(len(each) + spare for each in held) < pages:
            return []
        released, kept = Counter[int](), set(needs.matched)
        for count, own in enumerate(held, 1):
            released.update(own)
            freed = (page for page in own if cache.is_freed_by(page, released[page]))
            pages -= spare + sum(page not in kept for page in freed)
            if count >= slots and pages <= 0:
                return lower[:count]
        return []

    def _activate(self, sequence: Sequence, needs: PageNeeds, spare: int) -> bool:
        if not self._kv_manager.allocate(sequence, needs, spare):
            return False
        sequence.phase = Phase.PULLING  # and so in no step, at least until its pages are restored
        self.waiting.take(sequence)
        self._insert_active(sequence, next(self._serials))
        self._spare_pages += self._block_pages * (sequence.kind is Kind.GENERATE)
        uncached = sequence.page_hashes[sequence.num_computed // self._config.page_size :]
        self._producer_of |= dict.fromkeys(uncached, sequence)
        return True

    def _insert_active(self, sequence: Sequence, serial: int) -> None:
        order = math.inf if sequence.kind is Kind.CACHE_PIN else -sequence.precedence
        self._sort_keys[sequence] = order, serial
        insort(self.active, sequence, key=self._sort_keys.__getitem__)

    def _remove_active(self, sequence: Sequence) -> int:
        """Returns its serial number."""
        key = self._sort_keys[sequence]
        del self.active[bisect_left(self.active, key, key=self._sort_keys.__getitem__)]
        del self._sort_keys[sequence]
        return key[1]
