"""KV offloading to host memory: decides which pages to copy out of the pool, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.kv_cache.page_hash import PageHash

_POOL_SHARE_AHEAD = 1 / 8
_HOST_SHARE_AHEAD = 1 / 4  # what is saved ahead is in both tiers, and so wastes this one


@dataclass(eq=False)
class Copy:
    """Between pages of the pool and slots of host memory, pair by pair."""

    to_host: bool
    pages: list[int]
    slots: list[int]
    is_done: bool = False


class HostTier:
    """A second `PageCache` under the first, with the same hashes and the same directory.

    The pool's coldest pages are saved before their space is needed, so that evicting one
    seldom waits. Whoever moves the bytes calls `take_copies`, and `finish` for each when it has
    completed, in any order.
    """

    def __init__(self, pool: PageCache, slots: int, max_per_save: int) -> None:
        pool.saves_before_evicting = True
        self.slots = PageCache(slots, pool.directory)
        self.wanted = 0  # pages that an admission is waiting to find available
        self._pool = pool
        self._ahead = int(max(1, min(pool.total * _POOL_SHARE_AHEAD, slots * _HOST_SHARE_AHEAD)))
        self._max_per_save = min(max_per_save, self._ahead)
        self._unstarted: list[Copy] = []
        self._unfinished = 0
        self._save_holds: list[int] = []  # the slots of the one save under way, children first
        self._save_hashes: list[PageHash] = []

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def restore(self, slots: list[int], pages: Sequence[int]) -> Copy:
        """Copy matched slots into held, unpublished pages. Neither is reused until it is done."""
        self.slots.reserve(slots, 0)
        self._pool.begin_write(pages)
        return self._queue(Copy(False, list(pages), slots))

    def take_copies(self) -> list[Copy]:
        """The copies to start now."""
        lacking = self.wanted + self._ahead - self._pool.available
        if lacking > self._ahead // 2 and not self._save_holds:  # not a copy for every page
            self._save(min(lacking, self._max_per_save, self.slots.available))
        copies, self._unstarted = self._unstarted, []
        return copies

    def finish(self, copy: Copy) -> None:
        copy.is_done = True
        self._unfinished -= 1
        if copy.to_host:
            page_hashes = self._save_hashes if self._pool.end_save() else []
            self.slots.release(self._save_holds[::-1], page_hashes[::-1])
            self._save_holds, self._save_hashes = [], []
        else:
            self.slots.release(copy.slots, ())
            self._pool.end_write(copy.pages)

    def _save(self, count: int) -> None:
        copy = Copy(True, [], [])
        for page, page_hash in self._pool.begin_save(count):
            if kept := self.slots.match([page_hash]):  # it never changes, so once is enough
                (slot,) = kept
                self.slots.reserve(kept, 0)
            else:
                slot = self.slots.allocate()
                copy.pages.append(page)
                copy.slots.append(slot)
            self._save_holds.append(slot)
            self._save_hashes.append(page_hash)
        if self._save_holds:
            self._queue(copy)

    def _queue(self, copy: Copy) -> Copy:
        self._unstarted.append(copy)
        self._unfinished += 1
        return copy
