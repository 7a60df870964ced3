"""Images and video: as the caller names them, as files, and as tensors for the workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvrelay.core.media_layout import MediaLayout
from kvrelay.errors import InvalidRequest

Modality = Literal["image", "video"]


@dataclass(frozen=True, slots=True)
class MediaSource:
    """As the caller gave it, before anything is fetched or decoded."""

    kind: Modality
    # A URL, a path or base64; a file; or a processor's arrays, by their names.
    content: str | bytes | Mapping[str, Any]
    field: str  # the caller's name for it, for errors
    is_processed: bool = False  # bytes are then safetensors
    at: int | None = None  # how many characters of its text come before it

    @property
    def size(self) -> int:
        if isinstance(self.content, str | bytes):
            return len(self.content)
        return sum(getattr(array, "nbytes", 0) for array in self.content.values())


def interleaved(text: str, sources: Sequence[MediaSource]) -> list[str | MediaSource]:
    """The text, cut where the sources lie. One that does not say where follows the one before."""
    pieces: list[str | MediaSource] = []
    start = 0
    for source in sources:
        at = start if source.at is None else source.at
        if not start <= at <= len(text):
            raise InvalidRequest(
                f"The text_offset of {source.field} must be from {start} to {len(text)}.",
                source.field,
            )
        pieces += [text[start:at], source]
        start = at
    return [*pieces, text[start:]]


@dataclass(frozen=True, slots=True)
class MediaFile:
    kind: Modality
    data: bytes
    field: str  # the caller's name for it, for errors
    is_processed: bool = False  # a processor's output as safetensors, and not a file to decode


@dataclass(frozen=True, slots=True)
class Media:
    """The router keeps this until the request ends. A worker asks for tensors only on a miss."""

    layout: MediaLayout
    tensors: Mapping[bytes, bytes]  # safetensors for the vision encoder, by digest


@dataclass(frozen=True, slots=True)
class MediaPrompt:
    tokens: list[int]  # with the placeholders expanded, and without the cross-attention prefix
    media: Media
