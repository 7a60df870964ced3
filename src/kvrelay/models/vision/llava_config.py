"""From either layout's config.json to the way that a LLaVA lines up its rows."""

import re
from dataclasses import replace
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.media.llava_rows import LlavaRows
from kvrelay.models.config_fields import ConfigFields

CLIP, SIGLIP = "clip_vision_model", "siglip_vision_model"
_POOLS = ("average", "max", "conv", "bilinear")


def converted_rows(whole: Any) -> LlavaRows:
    """In transformers' layout, from its config object."""
    rows = _of_tiles(whole.vision_config, whole.vision_feature_select_strategy == "full")
    if whole.model_type == "llava":
        return rows
    rows = replace(rows, grids=_grids(whole.image_grid_pinpoints, rows), merge="spatial_unpad")
    if whole.model_type == "llava_onevision":
        most = _most_tiles(whole.vision_aspect_ratio)
        return replace(rows, most_tiles=most, pool="bilinear", video_newlines="one_token")
    if whole.model_type == "llava_next_video":
        pool = one_of(ConfigFields(whole.to_dict()), "spatial_pool_mode", *_POOLS[:3])
        return replace(rows, pool=pool, stride=whole.spatial_pool_stride, pools_first=True)
    return rows


def original_rows(config: ConfigFields, vision: Any) -> LlavaRows:
    keeps_all = one_of(config, "mm_vision_select_feature", "patch", "cls_patch") == "cls_patch"
    rows = _of_tiles(vision, keeps_all or vision.model_type == SIGLIP)
    merge = one_of(config, "mm_patch_merge_type", "flat", "spatial", "spatial_unpad")
    rows = replace(rows, merge=merge)
    if (shape := config.of_type("image_aspect_ratio", "square")) not in ("square", "pad"):
        grids = _grids(config.values.get("image_grid_pinpoints"), rows)
        rows = replace(rows, grids=grids, most_tiles=_most_tiles(shape))
    pools_first = one_of(config, "mm_resampler_type", "", "spatial_pool") == "spatial_pool"
    pools_first |= "LlavaVidForCausalLM" in config.values["architectures"]
    pool = one_of(config, "mm_spatial_pool_mode", *(_POOLS if pools_first else _POOLS[::-1]))
    places = ("one_token", "no_token", "frame", "grid")
    newlines = one_of(config, "mm_newline_position", *places)
    if not rows.has_newline or (pools_first and newlines == "one_token"):
        newlines = "no_token"
    if pool == "conv" and not pools_first:
        raise SetupError("mm_spatial_pool_mode in config.json is conv, with no mm_resampler_type.")
    stride = config.size("mm_spatial_pool_stride", 2)
    return replace(rows, pool=pool, stride=stride, pools_first=pools_first, video_newlines=newlines)


def one_of(config: ConfigFields, name: str, *choices: str) -> str:
    """The first is the default."""
    if (value := config.of_type(name, choices[0])) not in choices:
        raise SetupError(
            f"{name} in config.json is {value!r:.60}: only {', '.join(filter(None, choices))} "
            "can be followed."
        )
    return str(value)


def _of_tiles(vision: Any, keeps_first_row: bool) -> LlavaRows:
    if vision.model_type not in (CLIP, SIGLIP):
        raise SetupError(
            f"A vision tower of the type {vision.model_type!r:.60} is not supported: only CLIP, "
            "SigLIP and Pixtral are."
        )
    if vision.model_type == SIGLIP and not keeps_first_row:
        raise SetupError("SigLIP has no class row: vision_feature_select_strategy must be full.")
    has_class_row = keeps_first_row and vision.model_type == CLIP
    return LlavaRows(vision.image_size, vision.image_size // vision.patch_size, has_class_row)


def _grids(stated: Any, rows: LlavaRows) -> tuple[tuple[int, int], ...]:
    """A list of sizes, or a range of tiles such as `(1x1),...,(6x6)`."""
    if isinstance(stated, str) and (ends := re.findall(r"\((\d\d?)x(\d\d?)\)", stated)):
        down, across = (range(int(a), int(b) + 1) for a, b in zip(ends[0], ends[-1], strict=True))
        stated = [[y * rows.tile, x * rows.tile] for y in down for x in across]
    try:
        grids = tuple((int(height), int(width)) for height, width in stated)
    except (TypeError, ValueError):
        grids = ()
    if not grids or any(size < 1 or size % rows.tile for grid in grids for size in grid):
        raise SetupError(
            f"image_grid_pinpoints in config.json must list pairs of multiples of {rows.tile}."
        )
    if rows.has_class_row:
        raise SetupError("A picture that is cut into tiles cannot keep CLIP's class rows.")
    return grids


def _most_tiles(shape: str) -> int | None:
    if not (match := re.fullmatch(r"anyres(?:_max_([1-9]\d*))?", shape)):
        raise SetupError(
            f"The aspect ratio {shape!r:.60} in config.json is not supported: only square, pad, "
            "anyres and anyres_max_N are."
        )
    return int(match[1]) if match[1] else None
