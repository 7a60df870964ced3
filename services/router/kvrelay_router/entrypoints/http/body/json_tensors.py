"""Reads the pixels of a processor's output from JSON, a slice at a time.

They are millions of numbers. A JSON parser would hold the GIL for seconds, and make an object of
each.
"""

import math
import re
import secrets
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from kvrelay.core.media_arrays import as_numbers
from kvrelay.errors import InvalidRequest
from kvrelay_router.runtime.offload import yield_gil

_MAX_ARRAYS = 4096
_MAX_AXES = 8
_SLICE_BYTES = 2**17
_PAUSE_SECONDS = 1e-4
# A quote that is not escaped ends a string, so this is a key and never a part of some text.
_PIXELS = re.compile(rb'"(pixel_[a-z_]{1,32})"\s{0,64}:\s{0,64}(?=\[)')
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


class LiftedArrays:
    """`rest` is the JSON with a string in the place of each array."""

    def __init__(self, raw: bytearray) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}
        pieces: list[bytes | memoryview] = []
        done = at = 0
        while (at := _search(raw, b'"pixel_', at) + 1) > 0:
            if not (key := _PIXELS.match(raw, at - 1)):
                continue
            if len(self._arrays) == _MAX_ARRAYS:
                raise InvalidRequest(f"The body holds more than {_MAX_ARRAYS} arrays of pixels.")
            start, name = key.end(), secrets.token_hex(16)
            next_key = _find(raw, b'"', start, len(raw))
            stop = raw.rfind(b"]", start, _find(raw, b"}", start, next_key)) + 1
            try:
                self._arrays[name] = _read_array(raw, start, stop, is_mask=b"mask" in key[1])
            except ValueError:
                field = key[1].decode()
                complaint = f"{field} must be a rectangular array of numbers."
                raise InvalidRequest(complaint, field) from None
            pieces += [memoryview(raw)[done:start], b'"%b"' % name.encode()]
            done = at = stop
        self.rest = bytearray().join([*pieces, memoryview(raw)[done:]]) if pieces else raw
        self.bytes = sum(array.nbytes for array in self._arrays.values())

    def put_back(self, parsed: Any, fields: Iterable[str]) -> None:
        """Into the objects that those fields of the parsed `rest` hold."""
        waiting = [parsed.get(field) for field in fields] if isinstance(parsed, dict) else []
        while waiting and self._arrays:
            if isinstance(entry := waiting.pop(), list):
                waiting += entry
            elif isinstance(entry, dict):
                for key, value in entry.items():
                    if isinstance(value, str) and value in self._arrays:
                        entry[key] = self._arrays.pop(value)
        if self._arrays:
            raise InvalidRequest("Arrays of pixels belong in image_data or video_data.")


def lift_arrays(raw: bytearray) -> LiftedArrays | None:
    return LiftedArrays(raw) if _search(raw, b'"processor_output"', 0) >= 0 else None


def _search(raw: bytearray, text: bytes, start: int) -> int:
    for at in range(start, len(raw), _SLICE_BYTES):
        if (found := raw.find(text, at, at + _SLICE_BYTES + len(text))) >= 0:
            return found
    return -1


def _find(raw: bytearray, byte: bytes, start: int, stop: int) -> int:
    return stop if (at := raw.find(byte, start, stop)) < 0 else at


def _read_array(raw: bytearray, start: int, stop: int, *, is_mask: bool) -> NDArray[Any]:
    values, marks = [], []
    while start < stop:
        end = _find(raw, b",", start + _SLICE_BYTES, stop)
        if end - start > 2 * _SLICE_BYTES:  # no number is so long
            raise ValueError
        piece = raw[start:end]
        marks.append(piece.translate(None, _ALL_BUT_STRUCTURE))
        numbers = from_json(b"[" + piece.translate(_BRACKETS_TO_SPACES) + b"]")
        values.append(as_numbers(numbers).astype(np.bool_ if is_mask else np.float32))
        start = end + 1
        # numpy drops and retakes the GIL so often that the event loop would never get to demand it.
        time.sleep(_PAUSE_SECONDS)
    array: NDArray[Any] = np.concatenate(values)
    return array.reshape(_shape_of(b",".join(marks)))


def _shape_of(marks: bytes) -> list[int]:
    """From an array's brackets and commas. Raises `ValueError` unless it is rectangular."""
    opening = marks[: _MAX_AXES + 1]
    axes = len(opening) - len(opening.lstrip(b"["))
    if not 0 < axes <= _MAX_AXES:
        raise ValueError
    shape: list[int] = []
    expected = b""
    for depth in range(1, axes + 1):
        numbers = marks.count(b",", 0, marks.index(b"]" * depth)) + 1
        shape.insert(0, numbers // math.prod(shape))
        yield_gil()
        if shape[0] * len(expected) > len(marks):
            raise ValueError
        expected = b"[" + (expected + b",") * (shape[0] - 1) + expected + b"]"
    if marks != expected:
        raise ValueError
    return shape
