"""How a LLaVA arranges the rows of its tiles and frames, from either layout's config.json."""

import re
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.config.hf_config import ConfigFields
from kvrelay.errors import InvalidRequest, SetupError

CLIP, SIGLIP = "clip_vision_model", "siglip_vision_model"
_POOLS = ("average", "max", "conv", "bilinear")


@dataclass(frozen=True)
class LlavaTiling:
    tile: int  # in pixels
    side: int  # of a tile, in patches
    has_class_row: bool = False  # before a tile's patches
    grids: tuple[tuple[int, int], ...] = ()  # the (height, width) choices to cut an image to
    merge: str = "flat"  # or `spatial`, or `spatial_unpad`, which also ends each line with a row
    max_tiles: int | None = None  # caps an image's rows, and images that come together are not cut
    pool: str | None = None  # of frames: `average`, `max`, `conv` or `bilinear`; None: no video
    stride: int = 2
    pools_first: bool = False  # before the projector
    video_newlines: str = "no_token"  # or `one_token`, or after each `frame` or `grid` line

    @property
    def has_newline(self) -> bool:
        return self.merge == "spatial_unpad"

    @property
    def pooled_side(self) -> int:
        return -(-self.side // self.stride) if self.pool == "bilinear" else self.side // self.stride

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """How many tiles down and across an image of this size is cut into."""
        from transformers.image_processing_utils import select_best_resolution

        if min(height, width) < 1:
            raise InvalidRequest("image_sizes must be positive")
        down, across = select_best_resolution((height, width), list(self.grids))
        return down // self.tile, across // self.tile


def converted_tiling(whole: Any) -> LlavaTiling:
    """In transformers' layout, from its config object."""
    tiling = _one_tile(whole.vision_config, whole.vision_feature_select_strategy == "full")
    if whole.model_type == "llava":
        return tiling
    tiling = replace(
        tiling, grids=_grids(whole.image_grid_pinpoints, tiling), merge="spatial_unpad"
    )
    if whole.model_type == "llava_onevision":
        max_tiles = _max_tiles(whole.vision_aspect_ratio)
        return replace(tiling, max_tiles=max_tiles, pool="bilinear", video_newlines="one_token")
    if whole.model_type == "llava_next_video":
        pool = ConfigFields(whole.to_dict()).choice("spatial_pool_mode", *_POOLS[:3])
        return replace(tiling, pool=pool, stride=whole.spatial_pool_stride, pools_first=True)
    return tiling


def original_tiling(config: ConfigFields, vision: Any) -> LlavaTiling:
    keeps_all = config.choice("mm_vision_select_feature", "patch", "cls_patch") == "cls_patch"
    tiling = _one_tile(vision, keeps_all or vision.model_type == SIGLIP)
    merge = config.choice("mm_patch_merge_type", "flat", "spatial", "spatial_unpad")
    tiling = replace(tiling, merge=merge)
    if (shape := config.of_type("image_aspect_ratio", "square")) not in ("square", "pad"):
        grids = _grids(config.values.get("image_grid_pinpoints"), tiling)
        tiling = replace(tiling, grids=grids, max_tiles=_max_tiles(shape))
    pools_first = config.choice("mm_resampler_type", "", "spatial_pool") == "spatial_pool"
    pools_first |= "LlavaVidForCausalLM" in config.values["architectures"]
    pool = config.choice("mm_spatial_pool_mode", *(_POOLS if pools_first else _POOLS[::-1]))
    places = ("one_token", "no_token", "frame", "grid")
    newlines = config.choice("mm_newline_position", *places)
    if not tiling.has_newline or (pools_first and newlines == "one_token"):
        newlines = "no_token"
    if pool == "conv" and not pools_first:
        raise SetupError("mm_spatial_pool_mode in config.json is conv, with no mm_resampler_type.")
    stride = config.size("mm_spatial_pool_stride", 2)
    return replace(
        tiling, pool=pool, stride=stride, pools_first=pools_first, video_newlines=newlines
    )


def _one_tile(vision: Any, keeps_first_row: bool) -> LlavaTiling:
    if vision.model_type not in (CLIP, SIGLIP):
        raise SetupError(
            f"A vision encoder of the type {vision.model_type!r:.60} is not supported: only CLIP, "
            "SigLIP and Pixtral are."
        )
    if vision.model_type == SIGLIP and not keeps_first_row:
        raise SetupError("SigLIP has no class row: vision_feature_select_strategy must be full.")
    has_class_row = keeps_first_row and vision.model_type == CLIP
    return LlavaTiling(vision.image_size, vision.image_size // vision.patch_size, has_class_row)


def _grids(stated: Any, tiling: LlavaTiling) -> tuple[tuple[int, int], ...]:
    """A list of sizes, or a range of tiles such as `(1x1),...,(6x6)`."""
    if isinstance(stated, str) and (ends := re.findall(r"\((\d\d?)x(\d\d?)\)", stated)):
        down, across = (range(int(a), int(b) + 1) for a, b in zip(ends[0], ends[-1], strict=True))
        stated = [[y * tiling.tile, x * tiling.tile] for y in down for x in across]
    try:
        grids = tuple((int(height), int(width)) for height, width in stated)
    except (TypeError, ValueError):
        grids = ()
    if not grids or any(size < 1 or size % tiling.tile for grid in grids for size in grid):
        raise SetupError(
            f"image_grid_pinpoints in config.json must list pairs of multiples of {tiling.tile}."
        )
    if tiling.has_class_row:
        raise SetupError("An image that is cut into tiles cannot keep CLIP's class rows.")
    return grids


def _max_tiles(shape: str) -> int | None:
    if not (match := re.fullmatch(r"anyres(?:_max_([1-9]\d*))?", shape)):
        raise SetupError(
            f"The aspect ratio {shape!r:.60} in config.json is not supported: only square, pad, "
            "anyres and anyres_max_N are."
        )
    return int(match[1]) if match[1] else None
