"""Parses a body that is large by its files: each long string apart, a slice at a time."""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import TooLarge
from kvrelay_router.core.request import MAX_BODY_BYTES, TOO_MUCH_TEXT
from kvrelay_router.runtime.offload import yield_gil

_SLICE_BYTES = 2**20
_MAX_REST_BYTES = 2 * MAX_BODY_BYTES  # the text, with room for short files and indentation
_NEAR_A_CUT_BYTES = 16
# Whole escapes and characters. The two halves of a surrogate pair stay together.
_WHOLE = re.compile(
    rb"(?:[^\\\x80-\xff]++|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u]"
    rb"|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xff]...)*+",
    re.DOTALL,
)

# Where each API has its files. Any step may lead to a list.
_FILE_PATHS = (
    "messages.content.image_url",
    "messages.content.video_url",
    "messages.content.source.data",
    "messages.content.source.url",
    "messages.content.content.source.data",
    "messages.content.content.source.url",
    "input.content.image_url",
    "input.output.image_url",
)


def parse_with_long_strings(raw: bytearray, long_strings: Sequence[slice]) -> Any:
    """As `from_json` does. It raises `ValueError` for what is not JSON."""
    if len(raw) - sum(each.stop - each.start for each in long_strings) > _MAX_REST_BYTES:
        raise TooLarge(TOO_MUCH_TEXT)
    prefix, reader = secrets.token_hex(8), _StringReader(raw)
    strings, rest, done = {}, bytearray(), 0
    for number, span in enumerate(long_strings):
        name = f"{prefix}{number}"
        strings[name] = reader.read(span)
        rest += raw[done : span.start] + name.encode()
        done = span.stop
    rest += raw[done:]
    yield_gil()
    return _with_strings(from_json(rest), strings)


class _StringReader:
    def __init__(self, raw: bytearray) -> None:
        self._raw = raw
        self._text_characters = 0

    def read(self, span: slice) -> str:
        pieces: list[str] = []
        at = span.start
        while at < span.stop:
            stop = self._cut(at, span.stop)
            pieces.append(from_json(b'"' + self._raw[at:stop] + b'"'))
            at = stop
            yield_gil()
        if not all(piece.isascii() for piece in pieces):  # so no base64, and up to 4 times the size
            self._text_characters += sum(map(len, pieces))
            if self._text_characters > MAX_BODY_BYTES:
                raise TooLarge(TOO_MUCH_TEXT)
        return "".join(pieces)

    def _cut(self, start: int, end: int) -> int:
        if (stop := start + _SLICE_BYTES) >= end:
            return end
        before = self._raw[stop - _NEAR_A_CUT_BYTES : stop]
        if before.isascii() and b"\\" not in before:
            return stop
        whole = _WHOLE.match(self._raw, start, stop)
        return whole.end() if whole and whole.end() > start else stop  # the parser then refuses it


def _with_strings(value: Any, strings: dict[str, str]) -> Any:
    if isinstance(value, str):
        return strings.get(value, value)
    if isinstance(value, list):
        return [_with_strings(item, strings) for item in value]
    if isinstance(value, dict):
        return {strings.get(key, key): _with_strings(item, strings) for key, item in value.items()}
    return value


def check_text_size(body: Any, media_fields: Iterable[str]) -> None:
    """`body` is parsed JSON of any shape."""
    files = [_values_at(body, path) for path in (*media_fields, *_FILE_PATHS)]
    if count_characters(body) - count_characters(files) > MAX_BODY_BYTES:
        raise TooLarge(TOO_MUCH_TEXT)


def _values_at(body: Any, path: str) -> list[Any]:
    values = [body]
    for name in path.split("."):
        items = (item for each in values for item in (each if isinstance(each, list) else [each]))
        values = [item[name] for item in items if isinstance(item, dict) and name in item]
        yield_gil()
    return values


def count_characters(value: Any) -> int:
    count, waiting = 0, [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            count += len(value)
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
    return count
