"""A JSON array that is encoded item by item.

Encoding a million logprobs in one call, or collecting them as objects, would hold the GIL and so
pause every stream.
"""

from typing import Any

import orjson


class JsonArray:
    def __init__(self) -> None:
        self._items = bytearray()

    def append(self, item: Any) -> None:
        if self._items:
            self._items += b","
        self._items += orjson.dumps(item)

    def encoded(self) -> orjson.Fragment:
        """Stands for the array inside anything that `orjson.dumps` is given."""
        return orjson.Fragment(b"".join((b"[", self._items, b"]")))
