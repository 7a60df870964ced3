"""Qwen3-VL and Qwen3.5. An image is as in Qwen2-VL, and a video is images between timestamps."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families import grids
from kvrelay_router.multimodal.preprocess.families.family import Item, Video
from kvrelay_router.multimodal.preprocess.families.qwen_vl import Qwen2VL
from kvrelay_router.multimodal.preprocess.families.video_frames import (
    resized_frames,
    written_timestamps,
)
from kvrelay_router.multimodal.splicing import Options, Spliced

_TIMESTAMP = r"(<\d+\.\d seconds>)" + re.escape("<|vision_start|><|video_pad|>")


class Qwen3VL(Qwen2VL):
    _video_defaults: ClassVar[dict[str, Any]] = {
        "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},  # of all frames
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "cap_pixels_per_frame": False,
        "max_video_tokens": 768,
    }

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        super().__init__(folder, tokenizer)
        self._tokenizer = tokenizer
        self._start, self._end = tokenizer.convert_tokens_to_ids(
            ["<|vision_start|>", "<|vision_end|>"]
        )

    def choose_frames(self, total: int, wanted: int) -> list[int]:
        return [int(at) for at in np.linspace(0, total - 1, wanted).round()]

    def video(self, video: Video, options: Options) -> Item:
        frames = resized_frames(video, self._frame_sides(video, options), self._frames)
        seconds = [index / video.fps for index in video.indices]
        steps = (seconds[at : at + self._depth] for at in range(0, len(seconds), self._depth))
        timestamps = [f"<{(step[0] + step[-1]) / 2:.1f} seconds>" for step in steps]
        return self._with_timestamps(self._item("video", frames), timestamps)

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        items = super().split(kind, tensors)
        if kind == "image":
            return items
        steps = sum(item.facts["steps"] for item in items)
        times = iter(written_timestamps(tensors, self._tokenizer, _TIMESTAMP, steps))
        return [self._with_timestamps(x, [*islice(times, x.facts["steps"])]) for x in items]

    def arrange(self, prompt: Spliced, options: Options) -> Spliced:
        """Each step of a video is placed as an image of its own."""
        placed = [
            grids.Grid(run.start, item.facts["height"], item.facts["width"])
            for item in prompt.items
            for run in prompt.layout.runs_within(item.start, item.stop)
        ]
        return replace(prompt, layout=grids.with_positions(prompt.layout, placed))

    def _with_timestamps(self, item: Item, timestamps: list[str]) -> Item:
        step = [self._start, *item.tokens[: len(item.tokens) // len(timestamps)], self._end]
        first, *later = (self._tokenizer.encode(x, add_special_tokens=False) for x in timestamps)
        tokens = step + [token for timestamp in later for token in timestamp + step]
        return replace(item, tokens=tokens, opening=first)

    def _frame_sides(self, video: Video, options: Options) -> tuple[int, int]:
        """The processor's bounds are on the pixels of all frames together."""
        processor, unit = self._frames, self._unit
        count, height, width, _ = video.frames.shape
        fewest, most = processor.size.shortest_edge, processor.size.longest_edge
        if processor.cap_pixels_per_frame:
            per_frame = min(processor.max_video_tokens * unit**2, most // count)
            most = count * max(per_frame, int(fewest * 1.05))
        count += -count % self._depth
        most = min(most, count * grids.whole_option(options, "max_pixels", unit**2, most))
        fewest = min(fewest, most)
        if min(height, width) < unit:
            growth = unit / min(height, width)
            height, width = int(height * growth), int(width * growth)

        rows, columns = round(height / unit), round(width / unit)
        if (pixels := count * rows * columns * unit**2) > most:
            excess = math.sqrt(count * height * width / most)
            rows, columns = (max(1, math.floor(side / excess / unit)) for side in (height, width))
        elif pixels < fewest:
            growth = math.sqrt(fewest / (count * height * width))
            rows, columns = (math.ceil(side * growth / unit) for side in (height, width))
        return rows * unit, columns * unit
