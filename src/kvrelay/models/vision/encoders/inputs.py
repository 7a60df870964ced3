"""Checks and reshapes an encoder's input, which may be a caller's own tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvrelay.errors import InvalidRequest


def checked_tensor(
    tensors: Mapping[str, Tensor], name: str, *shape: int | None, floats: bool = True
) -> Tensor:
    """A None in `shape` is any size but 0."""
    if (tensor := tensors.get(name)) is None:
        raise InvalidRequest(f"The processed media lack the tensor {name}.")
    fits = len(shape) == tensor.dim() and tensor.numel() > 0
    if not (fits and all(size in (None, n) for size, n in zip(shape, tensor.shape, strict=True))):
        wanted = ", ".join(str(size or "any") for size in shape)
        raise InvalidRequest(
            f"The tensor {name} is {list(tensor.shape)!r:.80}, and this model takes [{wanted}]."
        )
    if tensor.is_floating_point() != floats:
        raise InvalidRequest(f"The tensor {name} must hold {'floats' if floats else 'integers'}.")
    return tensor


def checked_frames(tensors: Mapping[str, Tensor], channels: int, unit: int) -> Tensor:
    frames = checked_tensor(tensors, "frames", None, channels, None, None)
    if any(side % unit for side in frames.shape[2:]):
        raise InvalidRequest(f"The sides of a processed image must be multiples of {unit}.")
    return frames


def patches_and_grid(frames: Tensor, patch: int, merge: int, depth: int) -> tuple[Tensor, Tensor]:
    """The flat patches of one step in time: `depth` frames, repeating the last if there are fewer.

    Each square of `merge` by `merge` patches, which becomes one row, is kept together.
    """
    frames = frames[torch.arange(depth).clamp(max=len(frames) - 1)]
    height, width = (side // patch for side in frames.shape[2:])
    squares = frames.view(depth, -1, height // merge, merge, patch, width // merge, merge, patch)
    patches = squares.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(height * width, -1)
    return patches, torch.tensor([[1, height, width]], device=frames.device)
