"""Gemma 4: an image keeps its shape within a budget of tokens. A video is smaller, timed images."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.gemma4 import image_processing_pil_gemma4 as pillow

from kvrelay.config.hf_config import read_config
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.common import parse_config
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families.family import Item, Preprocessor, Video, checked
from kvrelay_router.multimodal.preprocess.families.shading import shaded
from kvrelay_router.multimodal.preprocess.families.video_frames import (
    resized_frames,
    video_settings,
    written_timestamps,
)
from kvrelay_router.multimodal.splicing import Options

_VIDEO_DEFAULTS: dict[str, Any] = {"max_soft_tokens": 70, "do_normalize": True, "num_frames": 32}
_TIMESTAMP = r"(\d\d:\d\d) <\|image><\|video\|>"


class Gemma4(Preprocessor):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._config = config = parse_config("gemma4", read_config(folder))
        self._pictures: Any = pillow.Gemma4ImageProcessorPil.from_pretrained(folder)
        settings = _VIDEO_DEFAULTS | video_settings(folder)
        self._frames: Any = pillow.Gemma4ImageProcessorPil(**settings)
        self._patch: int = config.vision_config.patch_size
        self._unit: int = self._patch * config.vision_config.pooling_kernel_size
        self.markers = {"image": config.image_token_id, "video": config.video_token_id}
        self.default_frames = settings["num_frames"]

    def image(self, image: Image, several: bool, options: Options) -> Item:
        height, width = _sides(self._pictures, image.height, image.width)
        pixels = np.array(image.resize((width, height), self._pictures.resample))
        return self._image(shaded(np.moveaxis(pixels, -1, 0)[None], self._pictures))

    def video(self, video: Video, options: Options) -> Item:
        frames = resized_frames(video, _sides(self._frames, *video.frames.shape[1:3]), self._frames)
        times = (divmod(int(index / video.fps), 60) for index in video.indices)
        return self._video(frames, [f"{minutes:02}:{seconds:02}" for minutes, seconds in times])

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        if kind == "image":
            images = self._unpatched(tensors, "pixel_values", "image_position_ids")
            return [self._image(each[None]) for each in images]
        frames = self._unpatched(tensors, "pixel_values_videos", "video_position_ids")
        counts = checked(tensors, "num_frames_per_video", (None,), whole=True).tolist()
        if min(counts) < 1 or sum(counts) != len(frames):
            raise InvalidRequest(f"num_frames_per_video does not describe {len(frames)} frames")
        times = iter(written_timestamps(tensors, self._tokenizer, _TIMESTAMP, len(frames)))
        rest = iter(frames)
        return [self._video(torch.stack([*islice(rest, n)]), [*islice(times, n)]) for n in counts]

    def _image(self, frames: Tensor | Shades) -> Item:
        marker = self.markers["image"]
        return Item({"frames": frames}, self._frame_tokens(frames, marker), marker)

    def _video(self, frames: Tensor | Shades, timestamps: list[str]) -> Item:
        marker = self.markers["video"]
        frame, tokens = self._frame_tokens(frames, marker), list[int]()
        for timestamp in timestamps:
            text = f" {timestamp} " if tokens else f"{timestamp} "
            tokens += self._tokenizer.encode(text, add_special_tokens=False) + frame
        return Item({"frames": frames}, tokens, marker)

    def _frame_tokens(self, frames: Tensor | Shades, marker: int) -> list[int]:
        height, width = (frames.pixels if isinstance(frames, Shades) else frames).shape[2:]
        rows = [marker] * (height * width // self._unit**2)
        return [self._config.boi_token_id, *rows, self._config.eoi_token_id]

    def _unpatched(self, tensors: Mapping[str, Tensor], name: str, positions: str) -> list[Tensor]:
        """Puts the padded patches of a processor's output together again."""
        patch, pictures = self._patch, []
        patches = checked(tensors, name, (None, None, 3 * patch**2))
        places = checked(tensors, positions, (len(patches), patches.shape[1], 2), whole=True)
        for own, at in zip(patches, places, strict=True):
            columns, rows = (at.amax(0) + 1).tolist()
            if not (_is_padded_grid(at, rows, columns, self._unit // patch)):
                raise InvalidRequest(f"{positions} must be a grid, row by row, and then padding")
            squares = own[: rows * columns].view(rows, columns, patch, patch, 3)
            pictures.append(squares.permute(4, 0, 2, 1, 3).reshape(3, rows * patch, -1))
        return pictures


def _sides(processor: Any, height: int, width: int) -> tuple[int, int]:
    pool = processor.pooling_kernel_size
    patches = processor.max_soft_tokens * pool**2
    return pillow.get_aspect_ratio_preserving_size(
        height, width, processor.patch_size, patches, pool
    )


def _is_padded_grid(places: Tensor, rows: int, columns: int, pool: int) -> bool:
    if min(rows, columns) < 1 or rows % pool or columns % pool or rows * columns > len(places):
        return False
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    return torch.equal(places[: len(grid)], grid) and bool((places[len(grid) :] == -1).all())
