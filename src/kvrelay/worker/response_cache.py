"""The stored responses of one worker, bounded in bytes and in time."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

_OVERHEAD_BYTES = 1024  # of an entry's objects and links


@dataclass(slots=True)
class Entry:
    tenant: str
    response_id: str
    response: bytes  # empty in a tombstone, which is what a deletion leaves
    history: bytes
    expires_at: float
    holders: set[str]  # the ids of the workers that were given a copy

    @property
    def size(self) -> int:
        return len(self.response_id) + len(self.response) + len(self.history) + _OVERHEAD_BYTES


class ResponseCache:
    """Not a `TLRUCache`, which cannot be listed quickly, or without changing its order."""

    def __init__(self, max_bytes: int, now: Callable[[], float]) -> None:
        self.now = now
        self._max_bytes = max_bytes
        # Each tenant's, the least recently used first.
        self._entries: defaultdict[str, OrderedDict[str, Entry]] = defaultdict(OrderedDict)
        self._bytes: Counter[str] = Counter()

    def get(self, tenant: str, response_id: str) -> Entry | None:
        if (own := self._entries.get(tenant)) is None or (entry := own.get(response_id)) is None:
            return None
        if entry.expires_at <= self.now():
            self._remove(entry)
            return None
        own.move_to_end(response_id)
        return entry

    def add(self, entry: Entry) -> None:
        """At the cost of the tenant that holds the most, so that none can push the others out."""
        for tenant in list(self._entries):
            while tenant in self._entries and self._oldest(tenant).expires_at <= self.now():
                self._remove(self._oldest(tenant))
        self._entries[entry.tenant][entry.response_id] = entry
        self._bytes[entry.tenant] += entry.size
        while self._bytes.total() > self._max_bytes:
            [(largest, _)] = self._bytes.most_common(1)
            self._remove(self._oldest(largest))

    def erase(self, entry: Entry) -> None:
        self._bytes[entry.tenant] -= len(entry.response) + len(entry.history)
        entry.response = entry.history = b""

    def entries(self) -> list[Entry]:
        return [entry for own in self._entries.values() for entry in own.values()]

    def _oldest(self, tenant: str) -> Entry:
        return next(iter(self._entries[tenant].values()))

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.tenant][entry.response_id]
        self._bytes[entry.tenant] -= entry.size
        if not self._entries[entry.tenant]:
            del self._entries[entry.tenant], self._bytes[entry.tenant]
        # A list from `entries` may outlive it, and must neither keep its memory nor copy it.
        entry.response, entry.history, entry.holders = b"", b"", set()
