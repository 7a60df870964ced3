"""What a caller attaches to a prompt, and what becomes of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvrelay.media.layout import MediaLayout

Kind = Literal["image", "video"]


@dataclass(frozen=True, slots=True)
class Attachment:
    kind: Kind
    data: bytes
    field: str  # the caller's name for it, for errors
    is_processed: bool = False  # a processor's output as safetensors, and not a file to decode


@dataclass(frozen=True, slots=True)
class Media:
    """The router keeps this until the request ends. A worker asks for tensors only on a miss."""

    layout: MediaLayout
    tensors: Mapping[bytes, bytes]  # safetensors for the tower, by digest


@dataclass(frozen=True, slots=True)
class MediaPrompt:
    tokens: list[int]  # with the placeholders expanded, and without `layout.lead`
    media: Media
