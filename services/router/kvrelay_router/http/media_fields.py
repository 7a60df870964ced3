"""Images and video in JSON: OpenAI's content parts, and SGLang's `image_data` and `video_data`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvrelay.media.prompt import Kind
from kvrelay.media.source import Source
from kvrelay_router.field_checks import check_size, invalid
from kvrelay_router.http.body import Fields
from kvrelay_router.request import MAX_SOURCES

_FIELDS: dict[Kind, str] = {"image": "image_data", "video": "video_data"}
_DETAILS = (None, "auto", "low", "high", "original")
_ITEMS = (
    'A URL, a data URL, base64, {"url": …} or {"format": "processor_output", …}, or a list of '
    "them. In a batch, one for all the prompts, or an entry for each."
)


class MediaUrl(Fields):
    url: str = Field(description="An http, https or data URL, or base64.")
    detail: Literal["auto", "low", "high", "original"] | None = Field(
        None, description="Has no effect: the model's processor chooses the size."
    )


class MediaOptionFields(Fields):
    media_options: dict[str, Any] | None = Field(
        None,
        description="For video: fps, num_frames, max_frames. For GLM-Image: target_h, target_w.",
    )


class MediaDataFields(MediaOptionFields):
    tensor_fields: ClassVar[tuple[str, ...]] = tuple(_FIELDS.values())

    image_data: str | dict[str, Any] | list[Any] | None = Field(None, description=_ITEMS)
    video_data: str | dict[str, Any] | list[Any] | None = Field(None, description="Likewise.")
    modalities: list[Any] | None = Field(None, description="Has no effect.")

    def media_of_prompts(self, count: int, *, is_batch: bool) -> list[dict[str, Any]]:
        """For each prompt, as keyword arguments of `PromptRequest`."""
        media: list[list[Source]] = [[] for _ in range(count)]
        for kind, field in _FIELDS.items():
            if (given := getattr(self, field)) in (None, []):
                continue
            if is_batch and isinstance(given, list):
                if len(given) != count:
                    complaint = f"must list one entry for each of {count} prompts, not {len(given)}"
                    raise invalid(field, complaint)
                entries = [_sources(kind, *entry) for entry in _numbered(field, given)]
            else:  # the same objects for every prompt, so that they are read and counted once
                entries = [_sources(kind, field, given)] * count
            for sources, own in zip(media, entries, strict=True):
                sources += own
        return [{"media": each, "media_options": self.media_options or {}} for each in media]


def _numbered(field: str, items: Sequence[Any]) -> list[tuple[str, Any]]:
    check_size(field, items, MAX_SOURCES, "entries")
    return [(f"{field}[{index}]", item) for index, item in enumerate(items)]


def _sources(kind: Kind, field: str, entry: Any) -> list[Source]:
    items = _numbered(field, entry) if isinstance(entry, list) else [(field, entry)]
    return [_source(kind, name, item) for name, item in items if item is not None]


def _source(kind: Kind, field: str, item: Any) -> Source:
    if isinstance(item, str):
        return Source(kind, item, field)
    if not isinstance(item, dict):
        raise invalid(field, "must be a string or an object")
    stated = {name: value for name, value in item.items() if value is not None}
    if "url" in stated:
        return Source(kind, _url_of(stated, field), field)
    # SGLang's callers name GLM-Image's target grids without a format.
    default = "processor_output" if "image_grid_thw" in stated else None
    written = stated.pop("format", default)
    if not isinstance(written, str) or written.lower() != "processor_output":
        raise invalid(field, 'must have a url, or the format "processor_output"')
    return Source(kind, stated, field, is_processed=True)


def _url_of(item: Mapping[str, Any], field: str) -> str:
    if others := item.keys() - {"url", "detail"}:
        raise invalid(field, f"may have only url and detail, not {min(others)[:100]!r}")
    if not isinstance(item["url"], str) or item.get("detail") not in _DETAILS:
        raise invalid(field, "must have a string as its url, and auto, low or high as its detail")
    return item["url"]
