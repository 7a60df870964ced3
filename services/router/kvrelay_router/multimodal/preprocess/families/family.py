"""The interface of a model family's preprocessor, which runs in the decoding processes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.splicing import Options, Spliced


@dataclass(frozen=True, slots=True)
class Video:
    frames: NDArray[np.uint8]  # [frame, height, width, RGB], upright
    indices: list[int]  # of those frames in the file
    total_frames: int
    fps: float  # of the file


@dataclass(frozen=True, slots=True)
class Item:
    """One image or video. Its tensors are all that the vision encoder gets, and are hashed."""

    tensors: Mapping[str, Tensor | Shades]
    tokens: list[int]  # take the place of its marker; empty if it has none, and only `facts` count
    row_token: int | None  # those of `tokens` that equal it take the encoder's rows, in order
    facts: Mapping[str, Any] = field(default_factory=dict)  # JSON, for `arrange`
    # Goes before `tokens`. It is not looked for in an expanded prompt, where it may have merged
    # with the text before it. Such an item's marker may come between its first token and its last.
    opening: list[int] = field(default_factory=list)


class Preprocessor(ABC):
    """`InvalidRequest` from a method gets the field's name; `__init__` may raise `SetupError`."""

    markers: Mapping[Modality, int]  # the token in a placeholder that an item's tokens replace
    default_frames = 0  # of a video, if its processor takes a number of them and not a rate

    @abstractmethod
    def __init__(self, folder: Path, tokenizer: Any) -> None: ...

    @abstractmethod
    def image(self, image: Image, several: bool, options: Options) -> Item:
        """`image` is upright RGB. `several` says that the prompt has other images."""

    def video(self, video: Video, options: Options) -> Item:
        raise InvalidRequest("this model takes no video")

    def choose_frames(self, total: int, wanted: int) -> list[int]:
        """Ascending indices; `wanted` is from 1 to `total`."""
        return [index * total // wanted for index in range(wanted)]

    @abstractmethod
    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        """The items in a processor's output, of which only finiteness has been checked."""

    def arrange(self, prompt: Spliced, options: Options) -> Spliced:
        """Sets positions or the cross-attention prefix, or appends tokens. It may have no item."""
        return prompt


def load_image_processor(folder: Path) -> Any:
    """Always Pillow's, so that a picture has one digest with torchvision installed or without."""
    return AutoImageProcessor.from_pretrained(folder, backend="pil")


def checked(
    tensors: Mapping[str, Tensor], name: str, shape: tuple[int | None, ...], whole: bool = False
) -> Tensor:
    """A caller's tensor as float32, or as int64 if `whole`. None is any length but 0."""
    if name not in tensors:
        raise InvalidRequest(f"the processor's output has no {name}")
    tensor = tensors[name]
    if tensor.is_floating_point() == whole:
        raise InvalidRequest(f"{name} must hold {'integers' if whole else 'floats'}")
    fits = tensor.ndim == len(shape) and all(
        wanted in (None, length) for wanted, length in zip(shape, tensor.shape, strict=True)
    )
    if not fits or not tensor.numel():
        expected = ", ".join("n" if length is None else str(length) for length in shape)
        raise InvalidRequest(f"{name} has shape {list(tensor.shape)}, and must have [{expected}]")
    return tensor.to(torch.int64 if whole else torch.float32)
