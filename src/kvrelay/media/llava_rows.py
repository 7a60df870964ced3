"""How LLaVA lines up the rows of its tiles and frames. The router counts an item's placeholders
with the same code that the tower arranges its rows with."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.errors import InvalidRequest

_SLACK = 1.1  # by which a picture's side may exceed `most_tiles` before it is shrunk


@dataclass(frozen=True)
class LlavaRows:
    tile: int  # in pixels
    side: int  # of a tile, in patches
    has_class_row: bool = False  # before a tile's patches
    grids: tuple[tuple[int, int], ...] = ()  # heights and widths in pixels to cut a picture to
    merge: str = "flat"  # or `spatial`, or `spatial_unpad`, which also ends each line with a row
    most_tiles: int | None = None  # their worth of rows; then too, several pictures are not cut
    pool: str | None = None  # of frames: `average`, `max`, `conv` or `bilinear`; None takes none
    stride: int = 2
    pools_first: bool = False  # before the projector
    video_newlines: str = "no_token"  # or `one_token`, or after each `frame` or `grid` line

    @property
    def has_newline(self) -> bool:
        return self.merge == "spatial_unpad"

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """In tiles."""
        from transformers.image_processing_utils import select_best_resolution

        if min(height, width) < 1:
            raise InvalidRequest("image_sizes must be positive")
        down, across = select_best_resolution((height, width), list(self.grids))
        return down // self.tile, across // self.tile

    def of_image(self, tiles: Tensor, newline: Tensor, size: list[int] | None) -> Tensor:
        """From `[tile, row, hidden]`. A picture that was cut has a `size`, and begins whole."""
        if size is None:
            return _ended(tiles[0], newline) if self.grids and self.has_newline else tiles[0]
        if self.merge == "flat":
            return tiles.flatten(0, 1)
        cut = tiles[1:].unflatten(1, (self.side, self.side)).unflatten(0, self.grid(*size))
        plane = cut.transpose(1, 2).flatten(2, 3).flatten(0, 1)
        if self.has_newline:
            plane = _ended(self._shrunk(_unpadded(plane, *size)), newline)
        return torch.cat([tiles[0], plane.flatten(0, 1)])

    def pooled(self, rows: Tensor) -> Tensor:
        """A frame's rows. A `conv` has weights, and so is the tower's to apply."""
        plane = rows.unflatten(0, (self.side, self.side))
        if self.pool == "bilinear":
            return _resized(plane, self._pooled_side, self._pooled_side).flatten(0, 1)
        pool = F.max_pool2d if self.pool == "max" else F.avg_pool2d
        return pool(plane.permute(2, 0, 1), self.stride).flatten(1).T

    def of_video(self, frames: Tensor, newline: Tensor) -> Tensor:
        """From `[frame, pooled row, hidden]`."""
        if self.video_newlines == "no_token":
            return frames.flatten(0, 1)
        lengths = {"one_token": frames[..., 0].numel(), "grid": self._pooled_side}
        lines = frames.reshape(-1, lengths.get(self.video_newlines, frames.shape[1]), len(newline))
        return _ended(lines, newline).flatten(0, 1)

    def count_image(self, tiles: int, size: list[int] | None) -> int:
        rows = self.side**2 + self.has_class_row
        return len(self.of_image(torch.zeros(tiles, rows, 1), torch.zeros(1), size))

    def count_video(self, frames: int) -> int:
        return len(self.of_video(torch.zeros(frames, self._pooled_side**2, 1), torch.zeros(1)))

    @property
    def _pooled_side(self) -> int:
        return -(-self.side // self.stride) if self.pool == "bilinear" else self.side // self.stride

    def _shrunk(self, plane: Tensor) -> Tensor:
        height, width, _ = plane.shape
        excess = math.sqrt(height * width / ((self.most_tiles or math.inf) * self.side**2))
        if excess <= _SLACK:
            return plane
        return _resized(plane, int(height // excess), int(width // excess))


def _unpadded(plane: Tensor, height: int, width: int) -> Tensor:
    """Without the patches that only filled the grid beside a picture of that shape."""
    down, across, _ = plane.shape
    if width / height > across / down:
        margin = (down - int(round(height * (across / width), 7))) // 2
        return plane[margin : down - margin]
    margin = (across - int(round(width * (down / height), 7))) // 2
    return plane[:, margin : across - margin]


def _resized(plane: Tensor, height: int, width: int) -> Tensor:
    resized: Tensor = F.interpolate(plane.permute(2, 0, 1)[None], (height, width), mode="bilinear")
    return resized[0].permute(1, 2, 0)


def _ended(lines: Tensor, newline: Tensor) -> Tensor:
    return torch.cat([lines, newline.expand(*lines.shape[:-2], 1, -1)], dim=-2)
