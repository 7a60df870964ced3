"""Serializes an image's or a video's tensors. Equal tensors give equal bytes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from kvrelay.errors import InvalidRequest

_TABLE = ".shades"


class Shades(NamedTuple):
    """Normalized pixels as bytes and a lookup table, in a quarter of the space of floats."""

    pixels: Tensor  # uint8 [..., channel, height, width]
    table: Tensor  # float32 [channel, 256]


def pack(tensors: Mapping[str, Tensor | Shades], salt: str = "") -> bytes:
    """The salt gives another digest, by which routers and workers share an item's work."""
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Shades):
            plain[name], plain[name + _TABLE] = tensor
        else:
            plain[name] = tensor
    metadata = {"salt": salt} if salt else None
    return save({name: tensor.contiguous() for name, tensor in plain.items()}, metadata)


def unpack(packed: bytes) -> dict[str, Tensor]:
    try:
        tensors = load(packed)
        for name in [name.removesuffix(_TABLE) for name in tensors if name.endswith(_TABLE)]:
            tensors[name] = _shaded(tensors[name], tensors.pop(name + _TABLE))
    except (SafetensorError, LookupError, ValueError, TypeError) as error:
        raise InvalidRequest(f"the tensors of an image or video are damaged: {error}") from error
    return tensors


def _shaded(pixels: Tensor, table: Tensor) -> Tensor:
    # In numpy, which keeps to this thread and leaves torch's threads to the steps.
    planes, shades = pixels.numpy().reshape(-1, *pixels.shape[-2:]), table.numpy()
    values = torch.empty(planes.shape, dtype=table.dtype)
    for index, (plane, out) in enumerate(zip(planes, values.numpy(), strict=True)):
        shades[index % pixels.shape[-3]].take(plane, out=out, mode="clip")
    return values.view(pixels.shape)
