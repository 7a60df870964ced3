"""Gemma 3: every image is squeezed into one square, and becomes the same number of tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from kvrelay.config.hf_config import read_config
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import SetupError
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


class Gemma3(Preprocessor):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self._config = parse_config("gemma3", read_config(folder))
        self._processor = load_image_processor(folder)
        if self._processor.do_pan_and_scan:
            raise SetupError(
                f"Pan-and-scan is not supported: turn do_pan_and_scan off in the processor's "
                f"config in {folder}."
            )
        self.markers = {"image": self._config.boi_token_id}

    def image(self, image: Image, several: bool, options: Options) -> Item:
        [pixels] = self._processor([image], **AS_BYTES)["pixel_values"]
        return self._item(shaded(pixels.copy(), self._processor))

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        side = self._config.vision_config.image_size
        return [
            self._item(each) for each in checked(tensors, "pixel_values", (None, 3, side, side))
        ]

    def _item(self, pixels: Tensor | Shades) -> Item:
        config = self._config
        rows = [config.image_token_id] * config.mm_tokens_per_image
        tokens = [config.boi_token_id, *rows, config.eoi_token_id]
        return Item({"pixel_values": pixels}, tokens, config.image_token_id)
