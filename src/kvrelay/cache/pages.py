"""Who holds each page of the pool, and which pages can be found again by name."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvrelay.cache.directory import Directory
from kvrelay.cache.names import PageName


class PageCounts(NamedTuple):
    total: int
    free: int
    cached: int
    in_use: int
    quarantined: int


class PageCache:
    """An allocator and a prefix tree in one. Every page is in exactly one state:

    - in use: some sequence holds it;
    - cached: named and unheld, so it can be matched or evicted;
    - quarantined: unheld, but a transfer that cannot be cancelled may still write to it;
    - free.

    A name hashes its parent's, so the tree needs no nodes: a dictionary walks it. Pages are
    released last first, so a parent is always more recent than its children and eviction in LRU
    order takes leaves only.

    Above another tier, a cached page is evicted only once it has been saved there. Pages are saved
    in LRU order too, so the saved ones are always the coldest.
    """

    def __init__(self, total: int, directory: Directory | None = None) -> None:
        self.total = total
        self.directory = Directory() if directory is None else directory
        self.saves_before_evicting = False
        self._free = list(reversed(range(total)))
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._saved: set[int] = set()  # the first of the cached
        self._being_saved: set[int] = set()  # the next
        self._unsaved: OrderedDict[int, None] = OrderedDict()  # the rest, above another tier
        self._is_save_sound = False
        self._being_written: set[int] = set()
        self._page_named: dict[PageName, int] = {}
        self._name_of: dict[int, PageName] = {}

    @property
    def available(self) -> int:
        """Pages that can be allocated at once."""
        return len(self._free) + len(self._saved if self.saves_before_evicting else self._cached)

    @property
    def reclaimable(self) -> int:
        """Likewise, once the cached ones have been saved."""
        return len(self._free) + len(self._cached)

    @property
    def named(self) -> int:
        return len(self._name_of)

    def counts(self) -> PageCounts:
        quarantined = len(self._being_written.difference(self._holders))
        return PageCounts(
            self.total, len(self._free), len(self._cached), len(self._holders), quarantined
        )

    def match(self, names: Iterable[PageName]) -> list[int]:
        """The pages of the longest known prefix of `names`."""
        pages = []
        for name in names:
            page = self._page_named.get(name)
            if page is None:
                break
            pages.append(page)
        return pages

    def known_pages(self, names: Sequence[PageName], limit: int) -> int:
        """How long `match` would be on the first `limit` names, found by bisection.

        Only for ordering: it may be off while a twin stands in for an evicted page.
        """
        if not limit or names[0] not in self._page_named:
            return 0
        return bisect_left(names, True, hi=limit, key=lambda name: name not in self._page_named)

    def shortfall(self, matched: list[int], fresh: int) -> int:
        """How many more pages would have to be reclaimable to hold `matched` and `fresh` more."""
        return sum(page in self._cached for page in matched) + fresh - self.reclaimable

    def taken_by(self, matched: list[int]) -> int:
        """How many of the available pages are among `matched`."""
        evictable = self._saved if self.saves_before_evicting else self._cached
        return sum(page in evictable for page in matched)

    def is_freed_by(self, page: int, releases: int) -> bool:
        """Whether a held page would be reclaimable once so many of its holders had let go."""
        return self._holders[page] == releases and page not in self._being_written

    def reserve(self, matched: list[int], fresh: int, spare: int = 0) -> list[int] | None:
        """Hold `matched` and `fresh` more pages if that leaves `spare` available; else none."""
        if self.taken_by(matched) + fresh + spare > self.available:
            return None
        for page in matched:
            self._uncache(page)
            self._holders[page] = self._holders.get(page, 0) + 1
        return matched + [self.allocate() for _ in range(fresh)]

    def allocate(self) -> int:
        """Hold one unnamed page. The caller has checked that one is available."""
        page = self._free.pop() if self._free else self._evict()
        self._holders[page] = 1
        return page

    def publish(self, page: int, name: PageName) -> None:
        """Name a held page whose KV is complete. If a twin has the name, this one stays private."""
        if name not in self._page_named:
            self._page_named[name] = page
            self._name_of[page] = name
            self.directory.add(name)

    def release(self, pages: Sequence[int], names: Sequence[PageName]) -> None:
        """Let go of a sequence's pages, of which the first are complete and have `names`."""
        for page in reversed(pages[len(names) :]):
            self._drop(page)
        for page, name in zip(reversed(pages[: len(names)]), reversed(names), strict=True):
            named = self._page_named.get(name)
            if named is None:  # its twin may have been evicted in the meantime
                self.publish(page, name)
            self._drop(page)
            if named is not None and named != page:
                self.touch([named])

    def touch(self, pages: Sequence[int]) -> None:
        """Count a prefix's pages as just used."""
        for page in reversed(pages):
            if page in self._cached:
                self._uncache(page)
                self._cache(page)

    def begin_save(self, count: int) -> list[tuple[int, PageName]]:
        """The coldest unsaved pages. They can still be matched. One save runs at a time."""
        pages = [
            self._unsaved.popitem(last=False)[0] for _ in range(min(count, len(self._unsaved)))
        ]
        self._being_saved.update(pages)
        self._is_save_sound = True
        return [(page, self._name_of[page]) for page in pages]

    def end_save(self) -> bool:
        """Those not used meanwhile can now be evicted. Returns whether the copy can be trusted."""
        self._saved |= self._being_saved
        self._being_saved.clear()
        return self._is_save_sound

    def begin_write(self, pages: Iterable[int]) -> None:
        """Keep held, unnamed pages from reuse until `end_write`, even if they are released."""
        self._being_written.update(pages)

    def end_write(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._being_written.remove(page)
            if page not in self._holders:
                self._free.append(page)

    def evict_all(self) -> None:
        self._is_save_sound = False  # the pages that it is reading may be reused
        while self._cached:
            self._free.append(self._evict())

    def forget_all(self) -> None:
        """Held pages lose their names too."""
        self.evict_all()
        for page in list(self._name_of):
            self._unname(page)

    def _evict(self) -> int:
        page = next(iter(self._cached))
        self._uncache(page)
        self._unname(page)
        return page

    def _cache(self, page: int) -> None:
        self._cached[page] = None
        if self.saves_before_evicting:
            self._unsaved[page] = None

    def _uncache(self, page: int) -> None:
        self._cached.pop(page, None)
        if self.saves_before_evicting:
            self._unsaved.pop(page, None)
            self._saved.discard(page)
            self._being_saved.discard(page)

    def _unname(self, page: int) -> None:
        name = self._name_of.pop(page)
        del self._page_named[name]
        self.directory.remove(name)

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._name_of:
            self._cache(page)
        elif page not in self._being_written:
            self._free.append(page)
