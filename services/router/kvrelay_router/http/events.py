"""Server-sent events as bytes."""

from collections.abc import Callable
from typing import Any

import orjson

from kvrelay_router.http.json_array import encode

# Encoded JSON holds no raw control character, so no caller's text can be taken for this.
_GAP = b"\0"


def encode_event(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode(content)


class EventTemplate:
    """For events that differ only in one string, around which `build` makes an event."""

    __slots__ = ("_after", "_before")

    def __init__(self, build: Callable[[Any], dict[str, Any]]) -> None:
        self._before, self._after = encode_event(build(orjson.Fragment(_GAP))).split(_GAP)

    def fill(self, text: str) -> bytes:
        return self._before + orjson.dumps(text) + self._after
