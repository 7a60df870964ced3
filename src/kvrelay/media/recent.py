"""The items of recent files, so that a chat's pictures are not decoded again at every turn."""

from collections import OrderedDict

from kvrelay.media.splicing import Prepared

_ITEM_BYTES, _TOKEN_BYTES = 1024, 40  # roughly, as Python objects


class RecentItems:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._items: OrderedDict[bytes, list[Prepared]] = OrderedDict()

    def get(self, key: bytes) -> list[Prepared] | None:
        if key in self._items:
            self._items.move_to_end(key)
        return self._items.get(key)

    def put(self, key: bytes, items: list[Prepared]) -> None:
        if key in self._items or _size(items) > self._max_bytes:
            return
        self._items[key] = items
        self._bytes += _size(items)
        while self._bytes > self._max_bytes:
            self._bytes -= _size(self._items.popitem(last=False)[1])


def _size(items: list[Prepared]) -> int:
    return sum(_ITEM_BYTES + len(item.tensors) + _TOKEN_BYTES * len(item.tokens) for item in items)
