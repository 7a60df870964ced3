"""Arranges the rows of LLaVA's tiles and frames into the rows of an image or a video.

The router counts an item's placeholder tokens with this same code.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.models.vision.llava_tiling import LlavaTiling

_SLACK = 1.1  # by which an image's side may exceed `max_tiles` before it is shrunk


def image_rows(
    tiling: LlavaTiling, tiles: Tensor, newline: Tensor, size: list[int] | None
) -> Tensor:
    """From `[tile, row, hidden]`. A tiled image has a `size`, and tile 0 is its thumbnail."""
    if size is None:
        has_newline = tiling.grids and tiling.has_newline
        return _with_newlines(tiles[0], newline) if has_newline else tiles[0]
    if tiling.merge == "flat":
        return tiles.flatten(0, 1)
    cut = tiles[1:].unflatten(1, (tiling.side, tiling.side)).unflatten(0, tiling.grid(*size))
    plane = cut.transpose(1, 2).flatten(2, 3).flatten(0, 1)
    if tiling.has_newline:
        plane = _with_newlines(_shrunk(tiling, _unpadded(plane, *size)), newline)
    return torch.cat([tiles[0], plane.flatten(0, 1)])


def pool_frame(tiling: LlavaTiling, rows: Tensor) -> Tensor:
    """A frame's rows. A `conv` has weights, and so is the encoder's to apply."""
    plane = rows.unflatten(0, (tiling.side, tiling.side))
    if tiling.pool == "bilinear":
        return _resized(plane, tiling.pooled_side, tiling.pooled_side).flatten(0, 1)
    pool = F.max_pool2d if tiling.pool == "max" else F.avg_pool2d
    return pool(plane.permute(2, 0, 1), tiling.stride).flatten(1).T


def video_rows(tiling: LlavaTiling, frames: Tensor, newline: Tensor) -> Tensor:
    """From `[frame, pooled row, hidden]`."""
    if tiling.video_newlines == "no_token":
        return frames.flatten(0, 1)
    lengths = {"one_token": frames[..., 0].numel(), "grid": tiling.pooled_side}
    lines = frames.reshape(-1, lengths.get(tiling.video_newlines, frames.shape[1]), len(newline))
    return _with_newlines(lines, newline).flatten(0, 1)


def count_image_rows(tiling: LlavaTiling, tiles: int, size: list[int] | None) -> int:
    rows = tiling.side**2 + tiling.has_class_row
    return len(image_rows(tiling, torch.zeros(tiles, rows, 1), torch.zeros(1), size))


def count_video_rows(tiling: LlavaTiling, frames: int) -> int:
    return len(video_rows(tiling, torch.zeros(frames, tiling.pooled_side**2, 1), torch.zeros(1)))


def _shrunk(tiling: LlavaTiling, plane: Tensor) -> Tensor:
    height, width, _ = plane.shape
    excess = math.sqrt(height * width / ((tiling.max_tiles or math.inf) * tiling.side**2))
    if excess <= _SLACK:
        return plane
    return _resized(plane, int(height // excess), int(width // excess))


def _unpadded(plane: Tensor, height: int, width: int) -> Tensor:
    """Without the patches that only filled the grid beside an image of that shape."""
    down, across, _ = plane.shape
    if width / height > across / down:
        margin = (down - int(round(height * (across / width), 7))) // 2
        return plane[margin : down - margin]
    margin = (across - int(round(width * (down / height), 7))) // 2
    return plane[:, margin : across - margin]


def _resized(plane: Tensor, height: int, width: int) -> Tensor:
    resized: Tensor = F.interpolate(plane.permute(2, 0, 1)[None], (height, width), mode="bilinear")
    return resized[0].permute(1, 2, 0)


def _with_newlines(lines: Tensor, newline: Tensor) -> Tensor:
    return torch.cat([lines, newline.expand(*lines.shape[:-2], 1, -1)], dim=-2)
