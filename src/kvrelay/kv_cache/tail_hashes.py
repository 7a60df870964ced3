"""Names the pages of windows and state snapshots, and finds where a cached prefix can resume."""

from collections.abc import Container, Sequence
from struct import pack

from kvrelay.core.cache_groups import CacheGroups
from kvrelay.kv_cache.page_hash import PageHash


class TailHashes:
    """Such a page is named by the hash of its block, its group, and its place in the group."""

    def __init__(self, groups: CacheGroups, page_size: int) -> None:
        self._windows = groups.windows
        self._size = page_size
        widths = [*(window.width for window in groups.windows), groups.state_pages]
        *self._window_suffixes, self._state_suffixes = (
            [pack("<HI", group, place) for place in range(width)]
            for group, width in enumerate(widths)
        )

    def of_blocks(self, group: int, page_hashes: Sequence[PageHash]) -> list[PageHash]:
        suffixes = self._window_suffixes[group]
        return [page_hash + suffix for page_hash in page_hashes for suffix in suffixes]

    def of_snapshot(self, page_hash: PageHash) -> list[PageHash]:
        """Of the state at the end of that block."""
        return [page_hash + suffix for suffix in self._state_suffixes]

    def of_tail(self, page_hashes: Sequence[PageHash]) -> list[PageHash]:
        """All that it takes to resume after these blocks: each window's, then the snapshot's."""
        hashes = []
        for group in range(len(self._windows)):
            hashes += self.of_blocks(group, page_hashes[self._first(group, len(page_hashes)) :])
        return hashes + self.of_snapshot(page_hashes[-1]) if page_hashes else []

    def resumable_blocks(self, page_hashes: Sequence[PageHash], cached: Container[PageHash]) -> int:
        """The most leading blocks whose tail is all cached.

        A tail can be evicted before or after an earlier one, so this steps back and cannot bisect.
        """
        blocks = len(page_hashes)
        while blocks:
            if not _has_all(cached, page_hashes[blocks - 1], self._state_suffixes):
                blocks -= 1
            elif (missing := self._missing_block(page_hashes, blocks, cached)) is not None:
                blocks = missing  # every length in between needs it too
            else:
                break
        return blocks

    def _missing_block(
        self, page_hashes: Sequence[PageHash], blocks: int, cached: Container[PageHash]
    ) -> int | None:
        for group, suffixes in enumerate(self._window_suffixes):
            for block in reversed(range(self._first(group, blocks), blocks)):
                if not _has_all(cached, page_hashes[block], suffixes):
                    return block
        return None

    def _first(self, group: int, blocks: int) -> int:
        return self._windows[group].start(blocks * self._size) // self._size


def _has_all(cached: Container[PageHash], page_hash: PageHash, suffixes: list[bytes]) -> bool:
    return all(page_hash + suffix in cached for suffix in suffixes)
