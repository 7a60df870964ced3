"""LLaVA in either layout: a picture is one square tile, or that and a grid of further tiles."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor
from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil
from transformers.models.llava_next.image_processing_pil_llava_next import (
    LlavaNextImageProcessorPil,
)
from transformers.models.llava_onevision.image_processing_pil_llava_onevision import (
    LlavaOnevisionImageProcessorPil,
)

from kvrelay.errors import InvalidRequest
from kvrelay.media.families.family import Family, Item, Video, checked, load_image_processor
from kvrelay.media.families.shading import AS_BYTES, shaded
from kvrelay.media.llava_rows import LlavaRows
from kvrelay.media.packing import Shades
from kvrelay.media.prompt import Kind
from kvrelay.media.splicing import Options
from kvrelay.models.config_fields import ConfigFields, read_config, read_json
from kvrelay.models.vision.configs import parsed
from kvrelay.models.vision.llava_config import converted_rows, original_rows
from kvrelay.models.vision.tower_folder import tower_folder, with_tower_config

_SETTINGS = ("size", "crop_size", "do_center_crop", "resample", "image_mean", "image_std")
_MOST_PIXELS = 1 << 27  # on the way to a tile: a thin strip swells when it is padded or scaled up


class _Llava(Family):
    """Each processor is one of transformers' Pillow classes."""

    _rows: LlavaRows
    _vocab_size: int
    _single: Any  # for a lone picture
    _frames: Any  # only its settings are used

    def _mark(self, tokenizer: Any) -> None:
        kinds: tuple[Kind, ...] = ("image", "video") if self._rows.pool else ("image",)
        self.markers = {kind: tokenizer.convert_tokens_to_ids(f"<{kind}>") for kind in kinds}

    def image(self, image: Image, several: bool, options: Options) -> Item:
        processor, is_cut = self._single, bool(self._rows.grids)
        if several and self._rows.most_tiles:
            processor, is_cut = _one_tile(processor, do_pad=True), False
        if not is_cut:
            _check_shape(processor, image.height, image.width)
        pixels = processor([image], **AS_BYTES)["pixel_values"][0]
        tiles = shaded(np.asarray(pixels if is_cut else pixels[None]), processor)
        return self._image(
            tiles, len(tiles.pixels), [image.height, image.width] if is_cut else None
        )

    def video(self, video: Video, options: Options) -> Item:
        _check_shape(self._frames, *video.frames.shape[1:3])
        frames = torch.stack([self._frame(torch.from_numpy(each)) for each in video.frames])
        return self._video(shaded(frames, self._frames), len(frames))

    def choose_frames(self, total: int, wanted: int) -> list[int]:
        """From the first to the last, as LLaVA-Video was trained."""
        return [index * (total - 1) // max(1, wanted - 1) for index in range(wanted)]

    def split(self, kind: Kind, tensors: Mapping[str, Tensor]) -> list[Item]:
        rows, tile = self._rows, (3, self._rows.tile, self._rows.tile)
        if kind == "video":
            videos = checked(tensors, "pixel_values_videos", (None, None, *tile))
            return [self._video(frames, len(frames)) for frames in videos]
        if not rows.grids:
            images = checked(tensors, "pixel_values", (None, *tile))
            return [self._image(image[None], 1, None) for image in images]
        images = checked(tensors, "pixel_values", (None, None, *tile))
        if rows.most_tiles and images.shape[1] == 1:
            return [self._image(image, 1, None) for image in images]
        sizes = checked(tensors, "image_sizes", (len(images), 2), whole=True).tolist()
        counts = [1 + down * across for down, across in (rows.grid(*size) for size in sizes)]
        if max(counts) != images.shape[1]:
            raise InvalidRequest(f"image_sizes imply {max(counts)} tiles, not {images.shape[1]}")
        return [
            self._image(image[:count], count, size)
            for image, count, size in zip(images, counts, sizes, strict=True)
        ]

    def _frame(self, frame: Tensor) -> Tensor:
        """As transformers' video processors do it through torchvision, which is not needed here."""
        size, tile, sides = self._frames.size, self._rows.tile, frame.shape[:2]
        scaled = [size.height, size.width]
        if size.shortest_edge:
            scaled = [size.shortest_edge * side // min(sides) for side in sides]
        mode = "bilinear" if self._frames.resample == 2 else "bicubic"  # Pillow's numbering
        pixels: Tensor = F.interpolate(
            frame.permute(2, 0, 1)[None], scaled, mode=mode, antialias=True
        )
        top, left = ((side - tile) // 2 for side in scaled)
        return pixels[0, :, top : top + tile, left : left + tile].contiguous()

    def _image(self, tiles: Tensor | Shades, count: int, size: list[int] | None) -> Item:
        sizes = {"image_sizes": torch.tensor(size)} if size else {}
        rows = self._rows.count_image(count, size)
        return self._item("image", {"pixel_values": tiles, **sizes}, rows)

    def _video(self, frames: Tensor | Shades, count: int) -> Item:
        return self._item("video", {"pixel_values_videos": frames}, self._rows.count_video(count))

    def _item(self, kind: Kind, tensors: Mapping[str, Tensor | Shades], rows: int) -> Item:
        # The original layout's vocabulary has no room for a marker, and any token will do.
        token = self.markers[kind] if self.markers[kind] < self._vocab_size else 0
        return Item(tensors, [token] * rows, token)


class Llava(_Llava):
    """In transformers' layout."""

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        config = read_config(folder)
        whole = parsed(config["model_type"], config)
        self._rows, self._vocab_size = converted_rows(whole), whole.text_config.vocab_size
        self._mark(tokenizer)
        if not self._rows.grids:
            self._single = load_image_processor(folder)
            return
        kind = (
            LlavaOnevisionImageProcessorPil if self._rows.most_tiles else LlavaNextImageProcessorPil
        )
        self._single = kind.from_pretrained(folder, image_grid_pinpoints=whole.image_grid_pinpoints)
        self._frames = _one_tile(self._single, **_video_settings(folder))


class OriginalLlava(_Llava):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        config = ConfigFields(with_tower_config(folder, read_config(folder)))
        vision = config.values["vision_config"]
        self._rows = original_rows(config, parsed(vision["model_type"], vision))
        self._vocab_size = config.size("vocab_size")
        self._mark(tokenizer)
        towers = load_image_processor(tower_folder(folder) or folder)
        self._frames = _one_tile(towers)
        self._single = _one_tile(towers, do_pad=config.values.get("image_aspect_ratio") == "pad")
        if grids := [list(grid) for grid in self._rows.grids]:
            self._single = LlavaNextImageProcessorPil(
                image_grid_pinpoints=grids, **_settings(towers)
            )


def _settings(processor: Any) -> dict[str, Any]:
    settings = {name: getattr(processor, name, None) for name in _SETTINGS}
    settings["do_center_crop"] = bool(settings["do_center_crop"])
    settings["crop_size"] = settings["crop_size"] or settings["size"]
    return settings


def _one_tile(like: Any, **changes: Any) -> Any:
    return LlavaImageProcessorPil(**_settings(like) | changes)


def _video_settings(folder: Path) -> dict[str, Any]:
    files = (folder / "processor_config.json", folder / "video_preprocessor_config.json")
    found: list[dict[str, Any]] = [read_json(file) if file.exists() else {} for file in files]
    stated = found[0].get("video_processor") or found[1]
    return {name: stated[name] for name in _SETTINGS if stated.get(name) is not None}


def _check_shape(processor: Any, height: int, width: int) -> None:
    short, long = sorted((height, width))
    scaled = (processor.size.shortest_edge or 0) ** 2 * long // short
    if (long**2 if processor.do_pad else scaled) > _MOST_PIXELS:
        raise InvalidRequest(f"at {width} x {height}, it is too long for this model to make square")
