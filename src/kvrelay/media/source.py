"""An image or a video as its caller gave it, before anything is fetched or decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import InvalidRequest
from kvrelay.media.prompt import Kind


@dataclass(frozen=True, slots=True)
class Source:
    kind: Kind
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


def interleaved(text: str, sources: Sequence[Source]) -> list[str | Source]:
    """The text, cut where the sources lie. One that does not say where follows the one before."""
    pieces: list[str | Source] = []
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
