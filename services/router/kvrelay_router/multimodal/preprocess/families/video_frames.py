"""What transformers' video processors do, without the torchvision that they need."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.config.hf_config import read_optional_json
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay_router.multimodal.preprocess.families.family import Video, checked
from kvrelay_router.multimodal.preprocess.families.shading import shaded


def video_settings(folder: Path) -> dict[str, Any]:
    """From the first file that has them, as transformers looks for them."""
    for name, key in (
        ("processor_config.json", "video_processor"),
        ("video_preprocessor_config.json", None),
        ("preprocessor_config.json", None),
    ):
        config = read_optional_json(folder / name)
        if found := config.get(key) if key else config:
            return {field: value for field, value in found.items() if value is not None}
    return {}


def resized_frames(video: Video, sides: tuple[int, int], processor: Any) -> Shades:
    frames = torch.from_numpy(video.frames).permute(0, 3, 1, 2)
    return shaded(F.interpolate(frames, sides, mode="bicubic", antialias=True), processor)


def written_timestamps(
    tensors: Mapping[str, Tensor], tokenizer: Any, pattern: str, count: int
) -> list[str]:
    """A processor's output has its videos' times only in its prompt, where `pattern` finds them."""
    ids = checked(tensors, "input_ids", (1, None), whole=True)[0].tolist()
    found = re.findall(pattern, tokenizer.decode(ids))
    if len(found) != count:
        raise InvalidRequest(f"input_ids has {len(found)} timestamps, and the videos need {count}")
    return found
