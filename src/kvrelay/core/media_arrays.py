"""A processor's output, from lists, arrays or tensors to the safetensors that it travels as."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from kvrelay.errors import InvalidRequest

_MAX_ARRAYS = 32


def as_safetensors(arrays: Mapping[str, Any], field: str) -> bytes:
    if len(arrays) > _MAX_ARRAYS:
        raise InvalidRequest(f"{field} may hold at most {_MAX_ARRAYS} arrays.", field)
    tensors = {}
    for name, value in arrays.items():
        try:
            if not name.isidentifier() or name.startswith("_"):
                raise ValueError
            tensors[name] = as_numbers(value)
        except (ValueError, OverflowError):
            raise InvalidRequest(
                f"{field} must hold rectangular arrays of numbers, and {name[:100]!r} is not one.",
                field,
            ) from None
    return save(tensors)


def as_numbers(values: Any) -> NDArray[Any]:
    """Booleans, integers or float32. Raises `ValueError` for anything else."""
    if hasattr(values, "detach"):  # torch's, which may be on a GPU or in a type that numpy lacks
        values = (values.float() if values.is_floating_point() else values).detach().cpu().numpy()
    if isinstance(values, list) and _holds_text(values):  # numpy would pad each to the longest
        raise ValueError
    array = np.asarray(values, order="C")
    if array.dtype.kind not in "biuf":
        raise ValueError
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _holds_text(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    nested = (each for each in values if isinstance(each, list)) if list in kinds else ()
    return str in kinds or any(map(_holds_text, nested))
