"""JSON bodies and server-sent events, as bytes.

A long array is encoded item by item. Encoding a million logprobs in one call, collecting them as
objects, or even copying their JSON would hold the GIL, and so pause every stream. Only
`bytes.join` copies without it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import orjson
from starlette.responses import Response

from kvrelay_router.runtime.offload import yield_gil

_CHUNK_BYTES = 2**18
# Encoded JSON holds no raw control character, so no caller's text can be taken for these.
_ARRAY_GAP, _TEXT_GAP = b"\1", b"\0"


class LongArray:
    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = chunks


def encode(content: Any) -> bytes:
    """A float32 vector gets the fewest digits that read back as the same float32."""
    arrays: list[LongArray] = []

    def leave_gap(value: object) -> orjson.Fragment:
        if not isinstance(value, LongArray):
            raise TypeError
        arrays.append(value)
        return orjson.Fragment(_ARRAY_GAP)

    yield_gil()
    encoded = orjson.dumps(content, leave_gap, orjson.OPT_SERIALIZE_NUMPY)
    if not arrays:
        return encoded
    first, *rest = encoded.split(_ARRAY_GAP)
    pieces = [first]
    for array, after in zip(arrays, rest, strict=True):
        pieces += [*array.chunks, after]
    return b"".join(pieces)


class JsonArray:
    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._tail = bytearray(b"[")
        self._separator = b""

    def append(self, item: Any) -> None:
        encoded = encode(item)
        self._tail += self._separator
        self._separator = b","
        if len(self._tail) + len(encoded) <= _CHUNK_BYTES:
            self._tail += encoded
        else:
            self._chunks += [bytes(self._tail), encoded]
            self._tail.clear()

    def encoded(self) -> orjson.Fragment | LongArray:
        """Stands for the array inside anything that `encode` is given."""
        end = bytes(self._tail) + b"]"
        return LongArray([*self._chunks, end]) if self._chunks else orjson.Fragment(end)


def sse_event(data: dict[str, Any], name: str = "") -> bytes:
    start = b"event: %b\ndata: " % name.encode() if name else b"data: "
    return b"".join((start, encode(data), b"\n\n"))


class EventTemplate:
    """A pre-serialized event, for those that differ in one string. `build` is given its gap."""

    __slots__ = ("_after", "_before")

    def __init__(self, build: Callable[[Any], bytes]) -> None:
        self._before, self._after = build(orjson.Fragment(_TEXT_GAP)).split(_TEXT_GAP)

    def fill(self, text: str) -> bytes:
        return self._before + orjson.dumps(text) + self._after


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")
