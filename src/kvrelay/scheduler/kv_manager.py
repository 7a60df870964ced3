"""Gives each sequence its KV pages: prefix cache hits from either tier, and then new pages."""

from array import array
from typing import NamedTuple

from kvrelay.kv_cache.host_tier import Copy, HostTier
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.kv_cache.page_hash import extend_hashes
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.sequence import Kind, Sequence


class PageNeeds(NamedTuple):
    matched: list[int]  # its prefix cache hit in the pool
    fresh: int  # how many other pages it needs
    restorable: list[int]  # the host tier's slots for the first of those


class KvCacheManager:
    def __init__(self, config: SchedulerConfig, cache: PageCache) -> None:
        self.host: HostTier | None = None
        self.restoring: dict[Sequence, Copy] = {}
        self.hit_tokens = {"pool": 0, "host": 0}  # at admission, not counting cache pins
        self._cache = cache
        self._size = config.page_size
        self._reuse_prefixes = config.reuse_prefixes

    def hash_pages(self, sequence: Sequence) -> None:
        """Without the prefix cache no page gets a hash, so none is matched or kept."""
        if self._reuse_prefixes:
            extend_hashes(
                sequence.page_hashes, sequence.root, sequence.tokens, self._size, sequence.media
            )

    def reusable_pages(self, sequence: Sequence) -> int:
        return min(len(sequence.page_hashes), sequence.reusable_length // self._size)

    def cached_pages(self, sequence: Sequence) -> int:
        """A cheap estimate of its hit in the pool, for ordering the queue."""
        return self._cache.estimate_match(sequence.page_hashes, self.reusable_pages(sequence))

    def uncached_tokens(self, sequence: Sequence) -> int:
        """An estimate of the tokens of a waiting sequence that are in no tier."""
        found = self._cache.directory.estimate_leading(sequence.page_hashes)
        return sequence.prefix_length - min(found, self.reusable_pages(sequence)) * self._size

    def needs(self, sequence: Sequence) -> PageNeeds:
        hashes = sequence.page_hashes[: self.reusable_pages(sequence)]
        matched = self._cache.match(hashes)
        restorable = self.host.slots.match(hashes[len(matched) :]) if self.host else []
        return PageNeeds(matched, -(-len(sequence.tokens) // self._size) - len(matched), restorable)

    def allocate(self, sequence: Sequence, needs: PageNeeds, spare: int) -> bool:
        """Give it all its pages if `spare` pages remain, and start restoring its host tier hit."""
        matched, fresh, restorable = needs
        cache, host = self._cache, self.host
        pages = cache.reserve(matched, fresh, spare)
        if pages is None:
            if host and cache.shortfall(matched, fresh + spare) <= 0:  # it fits after more saves
                host.wanted = max(host.wanted, cache.available_among(matched) + fresh + spare)
                host.slots.touch(restorable)  # those saves must not evict its own pages
            return False
        sequence.pages = array("i", pages)
        sequence.num_computed = sequence.num_scheduled = len(matched) * self._size
        if host and restorable:
            targets = pages[len(matched) :][: len(restorable)]
            self.restoring[sequence] = host.restore(restorable, targets)
        if sequence.kind is not Kind.CACHE_PIN:
            self.hit_tokens["pool"] += sequence.num_computed
            self.hit_tokens["host"] += len(restorable) * self._size
        return True

    def take_restored(self) -> list[Sequence]:
        """The sequences whose pages have come back from the host tier since the last call."""
        restored = [sequence for sequence, copy in self.restoring.items() if copy.is_done]
        for sequence in restored:
            pages = len(self.restoring.pop(sequence).pages)
            self.mark_computed(sequence, sequence.num_computed + pages * self._size)
            sequence.num_scheduled = sequence.num_computed
        return restored

    def mark_computed(self, sequence: Sequence, length: int) -> None:
        """Its KV is complete up to `length`, so its full pages enter the prefix cache."""
        complete = min(length // self._size, len(sequence.page_hashes))
        for index in range(sequence.num_computed // self._size, complete):
            self._cache.publish(sequence.pages[index], sequence.page_hashes[index])
        sequence.num_computed = length

    def free(self, sequence: Sequence) -> None:
        self.restoring.pop(sequence, None)
        complete = sequence.page_hashes[: sequence.num_computed // self._size]
        self._cache.release(sequence.pages, complete)
        sequence.pages = array("i")
        sequence.num_computed = sequence.num_scheduled = 0
        sequence.encoder_outputs.clear()
