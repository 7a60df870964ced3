"""Frames of any size as the flat patches that Qwen2-VL's and GLM-Image's towers take."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.inputs import shaped


def checked_frames(tensors: Mapping[str, Tensor], channels: int, unit: int) -> Tensor:
    frames = shaped(tensors, "frames", None, channels, None, None)
    if any(side % unit for side in frames.shape[2:]):
        raise InvalidRequest(f"The sides of a processed picture must be multiples of {unit}.")
    return frames


def patches_and_grid(frames: Tensor, patch: int, merge: int, depth: int) -> tuple[Tensor, Tensor]:
    """Of one step in time: `depth` frames, the last repeated if there are fewer.

    Each square of `merge` by `merge` patches, which becomes one row, is kept together.
    """
    frames = frames[torch.arange(depth).clamp(max=len(frames) - 1)]
    height, width = (side // patch for side in frames.shape[2:])
    squares = frames.view(depth, -1, height // merge, merge, patch, width // merge, merge, patch)
    patches = squares.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(height * width, -1)
    return patches, torch.tensor([[1, height, width]], device=frames.device)
