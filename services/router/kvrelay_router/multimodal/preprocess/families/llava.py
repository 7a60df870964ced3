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

from kvrelay.config.encoder_folder import encoder_folder, with_encoder_config
from kvrelay.config.hf_config import ConfigFields, read_config, read_json
from kvrelay.config.model_files import without_byte_order_marks
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.common import parse_config
from kvrelay.models.vision.encoders.llava_rows import count_image_rows, count_video_rows
from kvrelay.models.vision.llava_tiling import LlavaTiling, converted_tiling, original_tiling
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families.family import (
    Item,
    Preprocessor,
    Video,
    checked,
    load_image_processor,
)
from kvrelay_router.multimodal.preprocess.families.shading import AS_BYTES, shaded
from kvrelay_router.multimodal.splicing import Options

_SETTINGS = ("size", "crop_size", "do_center_crop", "resample", "image_mean", "image_std")
_MAX_PIXELS = 1 << 27  # on the way to a tile: a thin strip swells when it is padded or scaled up


class _Llava(Preprocessor):
    """Each processor is one of transformers' Pillow classes."""

    _tiling: LlavaTiling
    _vocab_size: int
    _single: Any  # for a lone picture
    _frames: Any  # only its settings are used

    def _mark(self, tokenizer: Any) -> None:
        kinds: tuple[Modality, ...] = ("image", "video") if self._tiling.pool else ("image",)
        self.markers = {kind: tokenizer.convert_tokens_to_ids(f"<{kind}>") for kind in kinds}

    def image(self, image: Image, several: bool, options: Options) -> Item:
        processor, is_cut = self._single, bool(self._tiling.grids)
        if several and self._tiling.max_tiles:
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

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        tiling, tile = self._tiling, (3, self._tiling.tile, self._tiling.tile)
        if kind == "video":
            videos = checked(tensors, "pixel_values_videos", (None, None, *tile))
            return [self._video(frames, len(frames)) for frames in videos]
        if not tiling.grids:
            images = checked(tensors, "pixel_values", (None, *tile))
            return [self._image(image[None], 1, None) for image in images]
        images = checked(tensors, "pixel_values", (None, None, *tile))
        if tiling.max_tiles and images.shape[1] == 1:
            return [self._image(image, 1, None) for image in images]
        sizes = checked(tensors, "image_sizes", (len(images), 2), whole=True).tolist()
        counts = [1 + down * across for down, across in (tiling.grid(*size) for size in sizes)]
        if max(counts) != images.shape[1]:
            raise InvalidRequest(f"image_sizes imply {max(counts)} tiles, not {images.shape[1]}")
        return [
            self._image(image[:count], count, size)
            for image, count, size in zip(images, counts, sizes, strict=True)
        ]

    def _frame(self, frame: Tensor) -> Tensor:
        """As transformers' video processors do it through torchvision, which is not needed here."""
        size, tile, sides = self._frames.size, self._tiling.tile, frame.shape[:2]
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
        rows = count_image_rows(self._tiling, count, size)
        return self._item("image", {"pixel_values": tiles, **sizes}, rows)

    def _video(self, frames: Tensor | Shades, count: int) -> Item:
        return self._item(
            "video", {"pixel_values_videos": frames}, count_video_rows(self._tiling, count)
        )

    def _item(self, kind: Modality, tensors: Mapping[str, Tensor | Shades], rows: int) -> Item:
        # The original layout's vocabulary has no room for a marker, and any token will do.
        token = self.markers[kind] if self.markers[kind] < self._vocab_size else 0
        return Item(tensors, [token] * rows, token)


class Llava(_Llava):
    """In transformers' layout."""

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        config = read_config(folder)
        whole = parse_config(config["model_type"], config)
        self._tiling, self._vocab_size = converted_tiling(whole), whole.text_config.vocab_size
        self._mark(tokenizer)
        if not self._tiling.grids:
            self._single = load_image_processor(folder)
            return
        kind = (
            LlavaOnevisionImageProcessorPil
            if self._tiling.max_tiles
            else LlavaNextImageProcessorPil
        )
        self._single = kind.from_pretrained(folder, image_grid_pinpoints=whole.image_grid_pinpoints)
        self._frames = _one_tile(self._single, **_video_settings(folder))


class OriginalLlava(_Llava):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        config = ConfigFields(with_encoder_config(folder, read_config(folder)))
        vision = config.values["vision_config"]
        self._tiling = original_tiling(config, parse_config(vision["model_type"], vision))
        self._vocab_size = config.size("vocab_size")
        self._mark(tokenizer)
        with without_byte_order_marks(encoder_folder(folder) or folder) as clean:
            encoders_processor = load_image_processor(clean)
        self._frames = _one_tile(encoders_processor)
        self._single = _one_tile(
            encoders_processor, do_pad=config.values.get("image_aspect_ratio") == "pad"
        )
        if grids := [list(grid) for grid in self._tiling.grids]:
            self._single = LlavaNextImageProcessorPil(
                image_grid_pinpoints=grids, **_settings(encoders_processor)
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
    if (long**2 if processor.do_pad else scaled) > _MAX_PIXELS:
        raise InvalidRequest(f"at {width} x {height}, it is too long for this model to make square")
