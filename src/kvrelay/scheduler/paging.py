"""One sequence's pages: found in either tier, held, named and let go."""

from array import array
from typing import NamedTuple

from kvrelay.cache.host_tier import Copy, HostTier
from kvrelay.cache.names import extend_names
from kvrelay.cache.pages import PageCache
from kvrelay.scheduler.batching import SchedulerConfig
from kvrelay.scheduler.priority import is_cache_pin
from kvrelay.scheduler.sequence import Sequence


class Needs(NamedTuple):
    matched: list[int]  # the pool's pages that it would share
    fresh: int  # its other pages
    restorable: list[int]  # the host tier's slots for the first of those


class Paging:
    def __init__(self, config: SchedulerConfig, cache: PageCache) -> None:
        self.host: HostTier | None = None
        self.restoring: dict[Sequence, Copy] = {}
        self.hit_tokens = {"pool": 0, "host": 0}  # found at admission, pins apart
        self._cache = cache
        self._size = config.page_size
        self._reuses = config.reuse_prefixes

    def name(self, sequence: Sequence) -> None:
        if self._reuses:
            extend_names(sequence.names, sequence.root, sequence.tokens, self._size, sequence.media)

    def reusable(self, sequence: Sequence) -> int:
        return min(len(sequence.names), sequence.reusable_length // self._size)

    def known(self, sequence: Sequence) -> int:
        """Its leading pages in the pool. Cheap, and only for ordering."""
        return self._cache.known_pages(sequence.names, self.reusable(sequence))

    def missing_tokens(self, sequence: Sequence) -> int:
        """Of a waiting sequence, in every tier."""
        found = min(self._cache.directory.about_leading(sequence.names), self.reusable(sequence))
        return sequence.prefix_length - found * self._size

    def needs(self, sequence: Sequence) -> Needs:
        names = sequence.names[: self.reusable(sequence)]
        matched = self._cache.match(names)
        restorable = self.host.slots.match(names[len(matched) :]) if self.host else []
        return Needs(matched, -(-len(sequence.tokens) // self._size) - len(matched), restorable)

    def hold(self, sequence: Sequence, needs: Needs, spare: int) -> bool:
        """Give it all its pages if that leaves `spare`, and start to bring back what is saved."""
        matched, fresh, restorable = needs
        cache, host = self._cache, self.host
        pages = cache.reserve(matched, fresh, spare)
        if pages is None:
            if host and cache.shortfall(matched, fresh + spare) <= 0:  # it fits after more saves
                host.wanted = max(host.wanted, cache.taken_by(matched) + fresh + spare)
                host.slots.touch(restorable)  # which must not push its own pages out
            return False
        sequence.pages = array("i", pages)
        sequence.filled = sequence.planned = len(matched) * self._size
        if host and restorable:
            targets = pages[len(matched) :][: len(restorable)]
            self.restoring[sequence] = host.restore(restorable, targets)
        if not is_cache_pin(sequence):
            self.hit_tokens["pool"] += sequence.filled
            self.hit_tokens["host"] += len(restorable) * self._size
        return True

    def take_restored(self) -> list[Sequence]:
        """Those whose pages have come back since the last call, and are now named."""
        restored = [sequence for sequence, copy in self.restoring.items() if copy.is_done]
        for sequence in restored:
            pages = len(self.restoring.pop(sequence).pages)
            self.fill(sequence, sequence.filled + pages * self._size)
            sequence.planned = sequence.filled
        return restored

    def fill(self, sequence: Sequence, length: int) -> None:
        complete = min(length // self._size, len(sequence.names))
        for index in range(sequence.filled // self._size, complete):
            self._cache.publish(sequence.pages[index], sequence.names[index])
        sequence.filled = length

    def release(self, sequence: Sequence) -> None:
        self.restoring.pop(sequence, None)
        self._cache.release(sequence.pages, sequence.names[: sequence.filled // self._size])
        sequence.pages = array("i")
        sequence.filled = sequence.planned = 0
        sequence.features.clear()
