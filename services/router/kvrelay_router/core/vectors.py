"""Vectors, which travel to and from the workers as float32 bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvrelay_router.core.field_checks import invalid

MAX_EMBEDDING_VALUE = 65_504  # the most that float16 holds

Vector = NDArray[np.float32]


def as_vector(data: bytes) -> Vector:
    return np.frombuffer(data, dtype=np.float32)


def vector_seconds(data: bytes) -> float:
    """A guess at the time to serialize a vector, for `offload`."""
    return 2e-5 + len(data) * 1e-8


@dataclass(frozen=True, slots=True)
class PromptEmbeds:
    """A prompt as the rows that would come out of the model's embedding table."""

    data: bytes
    rows: int
    width: int

    def __len__(self) -> int:
        return self.rows


def read_input_embeds(rows: Sequence[Sequence[float]]) -> PromptEmbeds:
    """Row by row, so that in a thread it never holds the GIL for long."""
    width = len(rows[0]) if rows else 0
    if not width:
        raise invalid("input_embeds", "must not be empty")
    if any(len(row) != width for row in rows):
        raise invalid("input_embeds", "must have rows of one width")
    values = np.stack([np.array(row, dtype=np.float64) for row in rows])
    if not (np.abs(values) <= MAX_EMBEDDING_VALUE).all():  # NaN fails too
        raise invalid("input_embeds", f"may hold only finite numbers within ±{MAX_EMBEDDING_VALUE}")
    return PromptEmbeds(values.astype(np.float32).tobytes(), len(rows), width)
