"""Pixtral and Mistral 3: a picture keeps its shape, and a token ends each line of its patches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from kvrelay.config.hf_config import read_config
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay.models.vision.common import parse_config
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families.family import (
    Item,
    Preprocessor,
    checked,
    load_image_processor,
)
from kvrelay_router.multimodal.preprocess.families.shading import AS_BYTES, shaded
from kvrelay_router.multimodal.splicing import Options


class Pixtral(Preprocessor):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        config = read_config(folder)
        whole = parse_config(config["model_type"], config)
        self._unit: int = whole.vision_config.patch_size * getattr(whole, "spatial_merge_size", 1)
        self._processor = load_image_processor(folder)
        ids = tokenizer.convert_tokens_to_ids(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
        self._patch, self._line_end, self._image_end = ids
        self.markers = {"image": self._patch}

    def image(self, image: Image, several: bool, options: Options) -> Item:
        output = self._processor([image], patch_size=self._unit, do_pad=False, **AS_BYTES)
        pixels = output["pixel_values"][0]
        return self._item(shaded(pixels.copy(), self._processor), *pixels.shape[1:])

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        images = checked(tensors, "pixel_values", (None, 3, None, None))
        sizes = checked(tensors, "image_sizes", (len(images), 2), whole=True)
        fits = (
            (sizes > 0) & (sizes % self._unit == 0) & (sizes <= sizes.new_tensor(images.shape[2:]))
        )
        if not fits.all():
            raise InvalidRequest(f"image_sizes must be multiples of {self._unit} in pixel_values")
        return [
            self._item(image[:, :height, :width], height, width)
            for image, (height, width) in zip(images, sizes.tolist(), strict=True)
        ]

    def _item(self, pixels: Tensor | Shades, height: int, width: int) -> Item:
        tokens = ([self._patch] * (width // self._unit) + [self._line_end]) * (height // self._unit)
        return Item({"pixel_values": pixels}, [*tokens[:-1], self._image_end], self._patch)
