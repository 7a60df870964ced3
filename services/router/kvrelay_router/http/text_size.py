"""A vision model's bodies may be large, but only by their files."""

from collections.abc import Iterable
from typing import Any

from kvrelay.errors import TooLarge
from kvrelay_router.request import MAX_BODY_BYTES, TOO_MUCH_TEXT

_PART_FIELDS = ("image_url", "video_url")


def check_text_size(body: Any, media_fields: Iterable[str]) -> None:
    """`body` is parsed JSON of any shape."""
    contents = _values(_listed(_values([body], ["messages"])), ["content"])
    files = _values([body], media_fields) + _values(_listed(contents), _PART_FIELDS)
    if _characters(body) - _characters(files) > MAX_BODY_BYTES:
        raise TooLarge(TOO_MUCH_TEXT)


def _values(objects: list[Any], names: Iterable[str]) -> list[Any]:
    return [each.get(name) for name in names for each in objects if isinstance(each, dict)]


def _listed(lists: list[Any]) -> list[Any]:
    return [item for each in lists if isinstance(each, list) for item in each]


def _characters(value: Any) -> int:
    count, waiting = 0, [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            count += len(value)
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
    return count
