"""Gives a sequence the pages of its windows and its recurrent state, and caches what it leaves."""

from array import array

from kvrelay.kv_cache.host_tier import HostTier
from kvrelay.kv_cache.page_cache import PageCache
from kvrelay.kv_cache.tail_hashes import TailHashes
from kvrelay.scheduler.config import SchedulerConfig
from kvrelay.scheduler.resume_points import first_points, handoff_length, snapshot_interval
from kvrelay.scheduler.sequence import Kind, Sequence
from kvrelay.scheduler.tail import Snapshot, Tail, TailHit, WindowTable


class TailManager:
    """A window takes pages as the sequence advances, and releases those that it has passed.

    A state is updated in place, so a cached one is a copy that a step writes on the way: a
    snapshot. Snapshots are a gain and not a need, and are skipped when no page is available.
    """

    def __init__(self, config: SchedulerConfig, cache: PageCache) -> None:
        self.hashes = TailHashes(config.groups, config.page_size)
        self._config = config
        self._cache = cache
        self._size = config.page_size
        self._state_pages = config.groups.state_pages
        self._window_width = config.groups.window_width
        self._interval = snapshot_interval(config)

    def find(self, sequence: Sequence, stored_blocks: int, host: HostTier | None) -> TailHit:
        """Steps back from the hit of the full group to one that every group can serve."""
        cache, size, hashes = self._cache, self._size, sequence.page_hashes[:stored_blocks]
        del hashes[self.hashes.resumable_blocks(hashes, cache.directory) :]
        names = self.hashes.of_tail(hashes)
        pages = tuple(map(cache.find, names))
        offloaded = (name for name, page in zip(names, pages, strict=True) if page is None)
        slots = tuple(host.slots.match(offloaded)) if host else ()
        blank = self._blank_pages(sequence, len(hashes))
        return TailHit(len(hashes) * size, stored_blocks * size, pages, slots, blank)

    def attach(self, sequence: Sequence, hit: TailHit, fresh: list[int]) -> None:
        """`fresh` is a page for each of `hit.slots`, and then the blank ones."""
        tail, rest = _tail(sequence), iter(fresh)
        pages = array("i", (next(rest) if page is None else page for page in hit.pages))
        tail.hit, tail.blank = hit, list(rest)
        tail.blocks, tail.state_length = hit.length // self._size, hit.length
        for window in self._config.groups.windows:
            first = window.start(hit.length) // self._size
            count = (tail.blocks - first) * window.width
            tail.windows.append(WindowTable(window, first, pages[:count]))
            del pages[:count]
        if self._state_pages:
            tail.origin = Snapshot(hit.length, pages)  # with no pages, it stands for zeros
            if hit.length < len(sequence.tokens):
                tail.state = self._take(tail, self._state_pages)
        generates = sequence.kind is Kind.GENERATE
        tail.handoff = handoff_length(sequence, self._size) if generates else len(sequence.tokens)
        if self._config.reuse_prefixes:
            tail.resume_points |= first_points(sequence, hit.length, hit.stored, self._size)

    def publish_restored(self, sequence: Sequence) -> None:
        tail = _tail(sequence)
        self._publish_windows(sequence, 0, tail.hit.length)
        if tail.origin:
            self._publish(sequence, tail.origin)

    def lacks(self, sequence: Sequence, length: int) -> int:
        """Pages that its windows need from the pool, to reach `length`."""
        tail = _tail(sequence)
        blocks = -(-length // self._size) - tail.blocks
        return max(0, blocks * self._window_width - len(tail.blank))

    def grow(self, sequence: Sequence, length: int) -> None:
        tail = _tail(sequence)
        if (blocks := -(-length // self._size) - tail.blocks) > 0:
            for table in tail.windows:
                table.pages += self._take(tail, blocks * table.window.width)
            tail.blocks += blocks

    def fit_chunk(self, sequence: Sequence, rows: int) -> int:
        """How many of its next `rows` can run in one step. Its windows grow to hold them."""
        tail, first = _tail(sequence), sequence.num_scheduled
        if self._state_pages and len(points := self._points(sequence, first, first + rows)) > 1:
            rows = min(points) - first  # a step writes one snapshot for each sequence
        if self._window_width:
            affordable = (len(tail.blank) + self._cache.available) // self._window_width
            rows = min(rows, (tail.blocks + affordable) * self._size - first)
            if image := self._config.image_across(sequence.media, first + rows):
                rows = max(0, image.start - first)
            self.grow(sequence, first + rows)
        return rows

    def next_snapshot(self, sequence: Sequence, first: int, stop: int) -> Snapshot | None:
        """The one to write in the step that takes its state from `first` tokens to `stop`."""
        if not self._config.reuse_prefixes:
            return None
        tail, cache, count = _tail(sequence), self._cache, self._state_pages
        if first < sequence.prefix_length:
            regular = min(stop, sequence.prefix_length - 1) // self._interval * self._interval
            length = max(self._points(sequence, first, stop), default=regular)
            if length > first and (pages := self._snapshot_pages(tail, length)):
                tail.unfinished.append(Snapshot(length, pages))
                return tail.unfinished[-1]
        # An edge is saved by the row after it. With overlap, a last row runs after the answer has
        # ended, and a snapshot that included it could not be cached.
        edge = (stop - 1) // self._size * self._size
        if sequence.kind is not Kind.GENERATE or edge < first or edge <= max(tail.resume_points):
            return None
        if tail.latest:
            tail.latest = Snapshot(edge, tail.latest.pages)
        elif len(tail.blank) + cache.available >= count:
            tail.latest = Snapshot(edge, self._take(tail, count))
        return tail.latest

    def advance(self, sequence: Sequence, length: int) -> None:
        """Steps have completed its tokens from `num_computed` to `length`."""
        tail, cache = _tail(sequence), self._cache
        self._publish_windows(sequence, sequence.num_computed, length)
        # Rows that its state lacks will run again, and attend to their windows again.
        behind = min(length, tail.state_length) if self._state_pages else length
        self._release_windows(tail, behind - behind % self._size)
        if tail.origin and length > tail.origin.length:
            cache.release(tail.origin.pages, ())
            tail.origin = None
        while tail.unfinished and tail.unfinished[0].length <= length:
            self._publish(sequence, snapshot := tail.unfinished.popleft())
            cache.release(snapshot.pages, ())
        if length == len(sequence.tokens):  # it does not generate, so its state is final
            self._publish(sequence, Snapshot(length, tail.state))
        if length >= sequence.prefix_length and len(tail.blank) > self._state_pages:
            cache.release(tail.blank[self._state_pages :], ())
            del tail.blank[self._state_pages :]

    def offered_pages(self, sequence: Sequence, reader_length: int) -> list[int]:
        """Of a completed sequence: the tail that a reader with `reader_length` tokens lacks."""
        tail, length = _tail(sequence), len(sequence.tokens)
        pages: list[int] = []
        for table, first in zip(tail.windows, self._firsts(reader_length, length), strict=True):
            pages += table.between(first, tail.blocks)
        return [*pages, *(tail.origin.pages if tail.origin else tail.state)]

    def pull_targets(self, sequence: Sequence, length: int) -> list[int]:
        """Where to read those pages to."""
        stop, count = -(-length // self._size), self._state_pages
        firsts = self._firsts(sequence.num_computed, length)
        for window, first in zip(self._config.groups.windows, firsts, strict=True):
            count += (stop - first) * window.width
        return _tail(sequence).blank[:count]

    def record_pull(self, sequence: Sequence, length: int) -> None:
        """`pull_targets` now hold its tail at `length`."""
        tail = _tail(sequence)
        pulled = array("i", self.pull_targets(sequence, length))
        del tail.blank[: len(pulled)]
        self._release_windows(tail, length)
        tail.blocks, tail.state_length = -(-length // self._size), length
        for table in tail.windows:
            count = (tail.blocks - table.first) * table.window.width - len(table.pages)
            table.pages += pulled[:count]
            del pulled[:count]
        self._publish_windows(sequence, sequence.num_computed, length)
        if tail.origin:
            self._cache.release(tail.origin.pages, ())
            tail.origin = Snapshot(length, pulled)
            self._publish(sequence, tail.origin)
        if self._config.reuse_prefixes:
            tail.resume_points.add(length)

    def free(self, sequence: Sequence) -> None:
        tail = _tail(sequence)
        for snapshot in (*tail.unfinished, tail.latest):
            if snapshot and snapshot.length <= sequence.num_computed:
                self._publish(sequence, snapshot)
        self._cache.release(tail.pages(), ())
        sequence.tail = Tail()

    def _blank_pages(self, sequence: Sequence, hit_blocks: int) -> int:
        config = self._config
        blocks = -(-len(sequence.tokens) // self._size) - hit_blocks
        if not blocks:
            return 0
        # A decode worker that pulls runs no long chunk. If it must, `fit_chunk` finds more pages.
        pulls = sequence.kind is Kind.GENERATE and sequence.pull_threshold is not None
        pages = sum(
            min(blocks, config.blocks_in_flight(window, has_chunk=not pulls)) * window.width
            for window in config.groups.windows
        )
        # Beside the live state, there is one to pull into or to keep the answer's snapshot in.
        keeps_latest = sequence.kind is Kind.GENERATE and config.reuse_prefixes
        states = 2 if keeps_latest or sequence.pull_threshold is not None else 1
        return pages + states * self._state_pages

    def _take(self, tail: Tail, count: int) -> "array[int]":
        pages = array("i", tail.blank[:count])
        del tail.blank[:count]
        pages.extend(self._cache.allocate() for _ in range(count - len(pages)))
        return pages

    def _snapshot_pages(self, tail: Tail, length: int) -> "array[int] | None":
        """A resume point of its prompt matters more than the one that blank pages are kept for."""
        if pages := self._cache.reserve([], self._state_pages):
            return array("i", pages)
        is_reserved = length in tail.resume_points and len(tail.blank) >= self._state_pages
        return self._take(tail, self._state_pages) if is_reserved else None

    def _points(self, sequence: Sequence, first: int, stop: int) -> list[int]:
        """Those that need a snapshot. At the end of its tokens, the state itself is one."""
        last = min(stop, len(sequence.tokens) - 1)
        return [point for point in _tail(sequence).resume_points if first < point <= last]

    def _firsts(self, reader_length: int, length: int) -> list[int]:
        """The first block that is pulled of each window."""
        windows = self._config.groups.windows
        return [max(window.start(length), reader_length) // self._size for window in windows]

    def _publish(self, sequence: Sequence, snapshot: Snapshot) -> None:
        blocks, past_edge = divmod(snapshot.length, self._size)
        if 0 < blocks <= len(sequence.page_hashes) and not past_edge:
            names = self.hashes.of_snapshot(sequence.page_hashes[blocks - 1])
            for page, name in zip(snapshot.pages, names, strict=True):
                self._cache.publish(page, name)

    def _publish_windows(self, sequence: Sequence, start: int, length: int) -> None:
        stop = min(length // self._size, len(sequence.page_hashes))
        for group, table in enumerate(_tail(sequence).windows):
            if (first := max(start // self._size, table.first)) < stop:
                names = self.hashes.of_blocks(group, sequence.page_hashes[first:stop])
                for page, name in zip(table.between(first, stop), names, strict=True):
                    self._cache.publish(page, name)

    def _release_windows(self, tail: Tail, position: int) -> None:
        """Blocks that no resume point needs are evicted first: a long prompt leaves far more of
        them than of full pages, and would otherwise flush the cache."""
        size = self._size
        for table in tail.windows:
            window = table.window
            if (first := window.start(position) // size) <= table.first:
                continue
            needed = [range(window.start(at) // size, at // size) for at in tail.resume_points]
            for block in range(table.first, min(first, tail.blocks)):
                if any(block in blocks for blocks in needed):
                    self._cache.release(table.between(block, block + 1), ())
                else:
                    self._cache.release_as_coldest(table.between(block, block + 1))
            del table.pages[: (first - table.first) * window.width]
            table.first = first


def _tail(sequence: Sequence) -> Tail:
    assert sequence.tail
    return sequence.tail
