"""LLaVA's tower in either layout: CLIP or SigLIP on square tiles or frames, and a projector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay.media.llava_rows import LlavaRows
from kvrelay.models.vision.backbones import square_backbone
from kvrelay.models.vision.configs import thawed
from kvrelay.models.vision.inputs import shaped
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.threads import each_tile
from kvrelay.models.vision.tower import Encoder


class Places(NamedTuple):
    """Where a layout may keep each part."""

    backbone: tuple[str, ...]
    projector: tuple[str, ...]
    resampler: tuple[str, ...]
    newline: tuple[str, ...]


@dataclass(frozen=True)
class Projector:
    linears: tuple[str, ...]  # the names of its layers, each with its dot
    outputs: int
    activation: str = "gelu"
    has_bias: bool = True

    def load(self, parts: Parts, prefixes: Sequence[str], inputs: int) -> nn.Module:
        from transformers.activations import ACT2FN

        if self.activation not in ACT2FN:
            raise SetupError(
                f"projector_hidden_act in config.json is unknown: {self.activation!r:.60}."
            )
        modules = []
        for name in self.linears:
            build = partial(nn.Linear, inputs, self.outputs, self.has_bias)
            modules += [parts.module(build, [p + name for p in prefixes]), ACT2FN[self.activation]]
            inputs = self.outputs
        return nn.Sequential(*modules[:-1])


@dataclass(frozen=True)
class LlavaTower:
    vision: str
    depths: tuple[int, ...]
    projector: Projector
    rows: LlavaRows
    places: Places = field(repr=False)

    @property
    def prefixes(self) -> tuple[str, ...]:
        backbone, projector, resampler, newline = self.places
        return (*backbone, *projector, *resampler, *(f"{name}." for name in newline))

    def load(self, parts: Parts) -> Encoder:
        config, rows, places = thawed(self.vision), self.rows, self.places
        backbone = square_backbone(parts, config, places.backbone, self.depths)
        width = config.hidden_size * len(self.depths)
        project = self.projector.load(parts, places.projector, width)
        pool = self._pool(parts, width)
        newline = None
        if rows.has_newline:
            newline = parts.tensor(places.newline, self.projector.outputs)
        kept = rows.side**2 + rows.has_class_row

        def encode_tile(pixels: Tensor) -> Tensor:
            tile: Tensor = project(backbone(pixels)[-kept:])
            return tile.float()

        def encode_frame(pixels: Tensor) -> Tensor:
            patches = backbone(pixels)[-(rows.side**2) :]
            frame = project(pool(patches)) if rows.pools_first else pool(project(patches).float())
            return frame.float()

        def encode(tensors: Mapping[str, Tensor]) -> Tensor:
            """`pixel_values_videos`; or `pixel_values`, with `image_sizes` if they are tiles."""
            is_video = rows.pool is not None and "pixel_values_videos" in tensors
            name = "pixel_values_videos" if is_video else "pixel_values"
            pixels = shaped(tensors, name, None, config.num_channels, rows.tile, rows.tile).unbind()
            end = torch.empty(0) if newline is None else newline.float()
            if is_video:
                return rows.of_video(torch.stack(each_tile(encode_frame, pixels)), end)
            size = self._size(tensors, len(pixels))
            return rows.of_image(torch.stack(each_tile(encode_tile, pixels)), end, size)

        return encode

    def _pool(self, parts: Parts, width: int) -> Callable[[Tensor], Tensor]:
        rows, prefixes = self.rows, self.places.resampler
        parts.pass_over(prefixes, "mm_projector")  # a second name for the projector
        if rows.pool != "conv":
            return rows.pooled
        build = partial(nn.Conv2d, width, width, rows.stride, rows.stride)
        conv = parts.module(build, [f"{prefix}pool." for prefix in prefixes])
        return lambda patches: conv(patches.T.unflatten(1, (rows.side, rows.side))).flatten(1).T

    def _size(self, tensors: Mapping[str, Tensor], tiles: int) -> list[int] | None:
        size, wanted = None, 1
        if self.rows.grids and "image_sizes" in tensors:
            size = shaped(tensors, "image_sizes", 2, floats=False).tolist()
            down, across = self.rows.grid(*size)
            wanted += down * across
        if tiles != wanted:
            raise InvalidRequest(f"pixel_values has {tiles} tiles, and must have {wanted}.")
        return size
