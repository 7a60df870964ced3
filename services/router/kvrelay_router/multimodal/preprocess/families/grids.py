"""What Qwen2-VL and GLM-Image share: pictures of any size, as grids with a position on each axis.

An item's tensor is `frames`, `[frame, channel, height, width]`. The encoder cuts out the patches.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from kvrelay.core.media_layout import AXES, MediaLayout
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.preprocess.families.family import checked
from kvrelay_router.multimodal.preprocess.families.shading import shaded


class Grid(NamedTuple):
    """Tokens from `start` on: for each of `times`, `height` rows of `width`."""

    start: int
    height: int
    width: int
    times: tuple[int, ...] = (0,)

    @property
    def stop(self) -> int:
        return self.start + len(self.times) * self.height * self.width


def with_positions(layout: MediaLayout, grids: Iterable[Grid]) -> MediaLayout:
    """A grid's axes all start at the next free position. So does the text that follows it."""
    parts: list[NDArray[Any]] = []
    first = token = position = 0
    for grid in grids:
        if not parts:
            first = token = position = grid.start
        text = np.arange(position, position + grid.start - token)
        axes = np.meshgrid(grid.times, range(grid.height), range(grid.width), indexing="ij")
        cells = np.stack(axes, -1).reshape(-1, AXES) + position + len(text)
        parts += [text.repeat(AXES), cells.ravel()]
        token, position = grid.stop, int(cells.max()) + 1
    positions = b"".join(part.astype(np.int32).tobytes() for part in parts)
    return replace(layout, first_placed=first, positions=positions, next_position=position)


def resized_picture(processor: Any, image: Image, size: Any) -> Shades:
    pixels = np.moveaxis(np.asarray(image), -1, 0)
    unit = processor.patch_size * processor.merge_size
    try:
        pixels = processor.resize(pixels, size=size, resample=processor.resample, factor=unit)
    except ValueError as error:  # too narrow, or too small
        raise InvalidRequest(f"the model cannot take a picture of this shape: {error}") from error
    return shaded(pixels.copy()[None], processor)


def checked_grids(tensors: Mapping[str, Tensor], name: str, merge: int) -> list[list[int]]:
    """Steps in time, and height and width in patches."""
    grids: list[list[int]] = checked(tensors, name, (None, AXES), whole=True).tolist()
    if any(min(grid) < 1 or grid[1] % merge or grid[2] % merge for grid in grids):
        raise InvalidRequest(f"{name} must be positive, with sides that are multiples of {merge}")
    return grids


def frames_of(
    tensors: Mapping[str, Tensor], name: str, grids: list[list[int]], processor: Any
) -> list[Tensor]:
    """Puts the flat patches of a processor's output together again."""
    patch, merge, depth = processor.patch_size, processor.merge_size, processor.temporal_patch_size
    sizes = [steps * height * width for steps, height, width in grids]
    patches = checked(tensors, name, (sum(sizes), 3 * depth * patch * patch))
    return [
        own.view(steps, height // merge, width // merge, merge, merge, 3, depth, patch, patch)
        .permute(0, 6, 5, 1, 3, 7, 2, 4, 8)
        .reshape(steps * depth, 3, height * patch, width * patch)
        for own, (steps, height, width) in zip(torch.split(patches, sizes), grids, strict=True)
    ]


def whole_option(options: Mapping[str, Any], name: str, minimum: int, default: int) -> int:
    value = options.get(name, default)
    if type(value) is not int or not minimum <= value < 1 << 31:
        raise InvalidRequest(f"{name} must be a whole number of at least {minimum}", name)
    return value
