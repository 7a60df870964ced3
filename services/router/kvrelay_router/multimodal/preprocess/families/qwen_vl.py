"""Qwen2-VL and Qwen2.5-VL. A video is resized as transformers does it, but with torch alone."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image
from torch import Tensor
from transformers import AutoConfig
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as pillow

from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families import grids
from kvrelay_router.multimodal.preprocess.families.family import Item, Preprocessor, Video, checked
from kvrelay_router.multimodal.preprocess.families.video_frames import (
    resized_frames,
    video_settings,
)
from kvrelay_router.multimodal.splicing import Options, Placed, Spliced

_FRAME_SIZE = {"shortest_edge": 128 * 28 * 28, "longest_edge": 768 * 28 * 28}  # in pixels
_TENSORS = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}
_MAX_TIME = 1 << 24  # positions, far past any context


class Qwen2VL(Preprocessor):
    _video_defaults: ClassVar[dict[str, Any]] = {"size": _FRAME_SIZE}

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self._config = config = AutoConfig.from_pretrained(folder)
        self.markers = {"image": config.image_token_id, "video": config.video_token_id}
        # By class, since many checkpoints name one that transformers no longer has.
        self._pictures: Any = pillow.Qwen2VLImageProcessorPil.from_pretrained(folder)
        settings: dict[str, Any] = deepcopy(self._video_defaults) | video_settings(folder)
        self._frames: Any = pillow.Qwen2VLImageProcessorPil(**settings)
        self._unit: int = self._pictures.patch_size * self._pictures.merge_size
        self._depth: int = self._pictures.temporal_patch_size

    def image(self, image: Image, several: bool, options: Options) -> Item:
        size = self._size(self._pictures, options)
        return self._item("image", grids.resized_picture(self._pictures, image, size))

    def choose_frames(self, total: int, wanted: int) -> list[int]:
        return super().choose_frames(total, wanted - wanted % self._depth or wanted)

    def video(self, video: Video, options: Options) -> Item:
        # Published processors allow a frame as much as a picture. Qwen's own tools do not.
        size = self._size(self._frames, {"max_pixels": _FRAME_SIZE["longest_edge"], **options})
        height, width = video.frames.shape[1:3]
        try:
            sides = pillow.smart_resize(
                height, width, self._unit, size.shortest_edge, size.longest_edge
            )
        except ValueError as error:
            raise InvalidRequest(f"the model cannot take a video of this shape: {error}") from error
        frames = resized_frames(video, sides, self._frames)
        rate = len(video.indices) / video.total_frames * video.fps
        return self._item("video", frames, seconds=self._depth / rate)

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        pixels, grid = _TENSORS[kind]
        shapes = grids.checked_grids(tensors, grid, self._pictures.merge_size)
        seconds = [1.0] * len(shapes)
        if kind == "video" and (given := tensors.get("second_per_grid_ts")) is not None:
            name = "second_per_grid_ts"
            seconds = checked({name: given.float()}, name, (len(shapes),)).tolist()
        frames = grids.frames_of(tensors, pixels, shapes, self._pictures)
        return [self._item(kind, *pair) for pair in zip(frames, seconds, strict=True)]

    def arrange(self, prompt: Spliced, options: Options) -> Spliced:
        placed = [
            grids.Grid(item.start, item.facts["height"], item.facts["width"], self._times(item))
            for item in prompt.items
        ]
        return replace(prompt, layout=grids.with_positions(prompt.layout, placed))

    def _times(self, item: Placed) -> tuple[int, ...]:
        return tuple(range(item.facts["steps"]))

    def _item(self, kind: Modality, frames: Tensor | Shades, seconds: float = 1.0) -> Item:
        """`seconds` are those of one step in time."""
        count, _, height, width = (frames.pixels if isinstance(frames, Shades) else frames).shape
        steps, height, width = -(-count // self._depth), height // self._unit, width // self._unit
        facts = {"steps": steps, "height": height, "width": width, "seconds": seconds}
        marker = self.markers[kind]
        return Item({"frames": frames}, [marker] * (steps * height * width), marker, facts)

    def _size(self, processor: Any, options: Options) -> Any:
        """`max_pixels` can only lower the model's own bound."""
        min_pixels, max_pixels = processor.size.shortest_edge, processor.size.longest_edge
        max_pixels = min(
            max_pixels, grids.whole_option(options, "max_pixels", self._unit**2, max_pixels)
        )
        return SizeDict(shortest_edge=min(min_pixels, max_pixels), longest_edge=max_pixels)


class Qwen25VL(Qwen2VL):
    def _times(self, item: Placed) -> tuple[int, ...]:
        """A video's follow its clock. They are rounded down from float32, as in transformers."""
        if item.kind == "image":
            return super()._times(item)
        steps, seconds = item.facts["steps"], item.facts["seconds"]
        per_second = self._config.vision_config.tokens_per_second
        if not 0 <= steps * seconds * per_second < _MAX_TIME:
            raise InvalidRequest(f"a video cannot have {seconds:.3g} seconds to a pair of frames")
        times = np.arange(steps, dtype=np.float32) * (np.float32(seconds) * np.float32(per_second))
        return tuple(map(int, times))
