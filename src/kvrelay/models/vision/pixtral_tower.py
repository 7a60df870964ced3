"""Pixtral's tower takes a picture whole, at its own shape. Mistral 3 then merges its patches."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.backbones import pixtral_backbone
from kvrelay.models.vision.configs import thawed
from kvrelay.models.vision.inputs import shaped
from kvrelay.models.vision.llava_tower import Projector
from kvrelay.models.vision.parts import Parts
from kvrelay.models.vision.tower import Encoder

_BACKBONE = ("vision_tower.", "model.vision_tower.")
_PROJECTOR = ("multi_modal_projector.", "model.multi_modal_projector.")


@dataclass(frozen=True)
class Merger:
    side: int  # of the squares of patches that become one row
    norm_eps: float


@dataclass(frozen=True)
class PixtralTower:
    vision: str
    depths: tuple[int, ...]
    projector: Projector
    merger: Merger | None = None
    prefixes = (*_BACKBONE, *_PROJECTOR)

    def load(self, parts: Parts) -> Encoder:
        config, merger = thawed(self.vision), self.merger
        backbone = pixtral_backbone(parts, config, _BACKBONE, self.depths)
        width, side = config.hidden_size * len(self.depths), merger.side if merger else 1
        project = self.projector.load(parts, _PROJECTOR, width)
        if merger:
            build_norm = partial(nn.RMSNorm, width, merger.norm_eps)
            norm = parts.module(build_norm, [f"{prefix}norm." for prefix in _PROJECTOR])
            build = partial(nn.Linear, width * side**2, width, bias=False)
            merge = parts.module(build, [f"{p}patch_merger.merging_layer." for p in _PROJECTOR])
        unit = config.patch_size * side
        longest = -(-config.image_size // unit) * unit

        def encode(tensors: Mapping[str, Tensor]) -> Tensor:
            pixels = shaped(tensors, "pixel_values", config.num_channels, None, None)
            if any(size % unit or size > longest for size in pixels.shape[1:]):
                raise InvalidRequest(
                    f"The sides of pixel_values must be multiples of {unit}, up to {longest}."
                )
            rows = backbone(pixels)
            if merger:
                squares = norm(rows).view(pixels.shape[1] // unit, side, -1, side, width)
                rows = merge(squares.permute(0, 2, 4, 1, 3).flatten(2).flatten(0, 1))
            projected: Tensor = project(rows)
            return projected

        return encode
