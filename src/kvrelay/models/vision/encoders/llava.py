"""LLaVA's encoder in either layout: CLIP or SigLIP on square tiles or frames, and a projector."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.encoders.backbones import load_projector, square_backbone
from kvrelay.models.vision.encoders.base import Encode, each_tile
from kvrelay.models.vision.encoders.inputs import checked_tensor
from kvrelay.models.vision.encoders.llava_rows import image_rows, pool_frame, video_rows
from kvrelay.models.vision.encoders.loader import EncoderLoader, config_from_json
from kvrelay.models.vision.llava import LlavaVisionSpec
from kvrelay.models.vision.llava_tiling import LlavaTiling


def load_llava(spec: LlavaVisionSpec, loader: EncoderLoader) -> Encode:
    config, tiling, names = config_from_json(spec.config), spec.tiling, spec.names
    backbone = square_backbone(loader, config, names.backbone, spec.depths)
    width = config.hidden_size * len(spec.depths)
    project = load_projector(loader, spec.projector, names.projector, width)
    pool = _load_pool(spec, loader, width)
    newline = None
    if tiling.has_newline:
        newline = loader.tensor(names.newline, spec.projector.outputs)
    kept = tiling.side**2 + tiling.has_class_row

    def encode_tile(pixels: Tensor) -> Tensor:
        tile: Tensor = project(backbone(pixels)[-kept:])
        return tile.float()

    def encode_frame(pixels: Tensor) -> Tensor:
        patches = backbone(pixels)[-(tiling.side**2) :]
        frame = project(pool(patches)) if tiling.pools_first else pool(project(patches).float())
        return frame.float()

    def encode(tensors: Mapping[str, Tensor]) -> Tensor:
        """`pixel_values_videos`; or `pixel_values`, with `image_sizes` if they are tiles."""
        is_video = tiling.pool is not None and "pixel_values_videos" in tensors
        name = "pixel_values_videos" if is_video else "pixel_values"
        pixels = checked_tensor(
            tensors, name, None, config.num_channels, tiling.tile, tiling.tile
        ).unbind()
        end = torch.empty(0) if newline is None else newline.float()
        if is_video:
            return video_rows(tiling, torch.stack(each_tile(encode_frame, pixels)), end)
        size = _image_size(tiling, tensors, len(pixels))
        return image_rows(tiling, torch.stack(each_tile(encode_tile, pixels)), end, size)

    return encode


def _load_pool(
    spec: LlavaVisionSpec, loader: EncoderLoader, width: int
) -> Callable[[Tensor], Tensor]:
    tiling, prefixes = spec.tiling, spec.names.resampler
    loader.skip(prefixes, "mm_projector")  # a second name for the projector
    if tiling.pool != "conv":
        return partial(pool_frame, tiling)
    build = partial(nn.Conv2d, width, width, tiling.stride, tiling.stride)
    conv = loader.module(build, [f"{prefix}pool." for prefix in prefixes])
    return lambda patches: conv(patches.T.unflatten(1, (tiling.side, tiling.side))).flatten(1).T


def _image_size(tiling: LlavaTiling, tensors: Mapping[str, Tensor], tiles: int) -> list[int] | None:
    size, wanted = None, 1
    if tiling.grids and "image_sizes" in tensors:
        size = checked_tensor(tensors, "image_sizes", 2, floats=False).tolist()
        down, across = tiling.grid(*size)
        wanted += down * across
    if tiles != wanted:
        raise InvalidRequest(f"pixel_values has {tiles} tiles, and must have {wanted}.")
    return size
