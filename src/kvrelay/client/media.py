"""Converts images and videos to the fields of a protobuf `Media`."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvrelay.errors import InvalidRequest

MEDIA_OPTIONS = ("image_data", "video_data")

_URL = re.compile(r"\s*(https?|data|file):", re.IGNORECASE)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def media_list_fields(kind: str, given: Any) -> list[dict[str, Any]]:
    """`image_data` or `video_data`."""
    items = given if isinstance(given, list | tuple) else [given]
    return [media_fields(kind, path_if_local(item)) for item in items if item is not None]


def path_if_local(item: Any) -> Any:
    """A string that is neither a URL nor base64, which holds no dot, is a path on this machine."""
    is_path = (
        isinstance(item, str) and not _URL.match(item) and ("." in item or os.path.isfile(item))
    )
    return Path(item) if is_path else item


def media_fields(kind: str, item: Any) -> dict[str, Any]:
    """Never reads a file that a string names: messages may come from untrusted users."""
    fields: dict[str, Any] = {"kind": f"KIND_{kind.upper()}"}
    if isinstance(item, Mapping) and "url" in item:
        if others := item.keys() - {"url", "detail", "text_offset"}:
            raise ValueError(f"an {kind}_url has no {min(others)}")
        return media_fields(kind, item["url"]) | {"text_offset": item.get("text_offset")}
    if isinstance(item, Mapping):
        return fields | {"processor_output": _processor_output(item, f"{kind}_data")}
    content = read_content(item)
    return fields | {"url" if isinstance(content, str) else "data": content}


def read_content(item: Any) -> str | bytes:
    if isinstance(item, str | bytes):
        return item
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    if isinstance(item, os.PathLike):
        try:
            return Path(item).expanduser().read_bytes()
        except OSError as error:
            raise InvalidRequest(f"{str(item)[:200]} cannot be read: {error.strerror}.") from None
    if hasattr(item, "getexif"):
        return _encode_losslessly(item)
    raise TypeError("give a path, a URL, bytes, a PIL image or a processor's output")


def options_per_prompt(options: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """As in SGLang, a batch's list of images or videos has an entry for each prompt."""
    listed = {name: options[name] for name in MEDIA_OPTIONS if isinstance(options.get(name), list)}
    for name, entries in listed.items():
        if len(entries) not in (0, count):
            raise InvalidRequest(f"There are {count} prompts but {len(entries)} {name}.", name)
    return [
        {**options, **{name: entries[index] for name, entries in listed.items() if entries}}
        for index in range(count)
    ]


def _encode_losslessly(image: Any) -> bytes:
    from PIL import ImageOps  # whoever has an image has Pillow

    file, upright = io.BytesIO(), ImageOps.exif_transpose(image)
    if upright.mode in _PNG_MODES:
        upright.save(file, "PNG", compress_level=1)
    else:
        upright.save(file, "TIFF", compression="raw")
    return file.getvalue()


def _processor_output(item: Mapping[str, Any], field: str) -> bytes:
    from kvrelay.core.media_arrays import as_safetensors  # loads numpy

    arrays = {name: value for name, value in item.items() if value is not None}
    if str(arrays.pop("format", "processor_output")).lower() != "processor_output":
        raise ValueError('the only format is "processor_output"')
    return as_safetensors(arrays, field)
