"""Reads the public protobuf `Media`."""

from collections.abc import Sequence
from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router.core.constraints import parsed_json_object
from kvrelay_router.core.field_checks import check_size, invalid
from kvrelay_router.core.media import MediaSource, Modality
from kvrelay_router.core.request import MAX_SOURCES

_MAX_OPTIONS_CHARACTERS = 4096
_KINDS: dict[int, Modality] = {
    pb.Media.KIND_UNSPECIFIED: "image",
    pb.Media.KIND_IMAGE: "image",
    pb.Media.KIND_VIDEO: "video",
}


def read_media(
    message: pb.GenerateRequest | pb.TokenizeRequest | pb.Input, prefix: str = ""
) -> dict[str, Any]:
    """As keyword arguments of `InferenceRequest`."""
    options = {}
    if text := message.media_options_json:
        options = parsed_json_object("media_options_json", text, _MAX_OPTIONS_CHARACTERS)
    return {"media": read_sources(message.media, f"{prefix}media"), "media_options": options}


def read_sources(media: Sequence[pb.Media], field: str) -> list[MediaSource]:
    check_size(field, media, MAX_SOURCES, "images and videos")
    return [_read_source(each, f"{field}[{index}]") for index, each in enumerate(media)]


def _read_source(media: pb.Media, field: str) -> MediaSource:
    if media.kind not in _KINDS:
        raise invalid(field, "has a kind that this version of kvrelay does not have")
    if (given := media.WhichOneof("source")) is None:
        raise invalid(field, "must have data, a url or a processor_output")
    at = media.text_offset if media.HasField("text_offset") else None
    return MediaSource(
        _KINDS[media.kind], getattr(media, given), field, given == "processor_output", at
    )
