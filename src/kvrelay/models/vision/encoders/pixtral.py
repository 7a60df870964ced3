"""Pixtral's encoder takes an image whole, at its own shape. Mistral 3 then merges its patches."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.encoders.backbones import load_projector, pixtral_backbone
from kvrelay.models.vision.encoders.base import Encode
from kvrelay.models.vision.encoders.inputs import checked_tensor
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.pixtral import PixtralVisionSpec


def load_pixtral(spec: PixtralVisionSpec, loader: EncoderLoader) -> Encode:
    config, merger, prefixes = config_from_json(spec.config), spec.merger, spec.names.projector
    backbone = pixtral_backbone(loader, config, spec.names.backbone, spec.depths)
    width, side = config.hidden_size * len(spec.depths), merger.side if merger else 1
    project = load_projector(loader, spec.projector, prefixes, width)
    if merger:
        build_norm = partial(nn.RMSNorm, width, merger.norm_eps)
        norm = loader.module(build_norm, [f"{prefix}norm." for prefix in prefixes])
        build = partial(nn.Linear, width * side**2, width, bias=False)
        merge = loader.module(build, [f"{p}patch_merger.merging_layer." for p in prefixes])
    unit = config.patch_size * side
    longest = -(-config.image_size // unit) * unit

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        pixels = checked_tensor(tensors, "pixel_values", config.num_channels, None, None)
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
