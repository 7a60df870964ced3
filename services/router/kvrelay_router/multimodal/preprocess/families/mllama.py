"""Llama 3.2 Vision. An image is one token of text, and its rows are in the cross-attention prefix.

As in transformers, a token sees the real tiles of the latest pictures that stand side by side. One
that comes before every picture sees them all, with the tiles that only pad them.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoConfig

from kvrelay.core.media_layout import CROSS_PREFIX_ALIGNMENT, MediaLayout, Run, View
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families.family import (
    Item,
    Preprocessor,
    checked,
    load_image_processor,
)
from kvrelay_router.multimodal.splicing import Options, Placed, Spliced


class Mllama(Preprocessor):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        config = AutoConfig.from_pretrained(folder)
        self.markers = {"image": config.image_token_index}
        self._vision = vision = config.vision_config
        self._tile_rows: int = (vision.image_size // vision.patch_size) ** 2 + 1
        self._processor = load_image_processor(folder)

    def image(self, image: Image, several: bool, options: Options) -> Item:
        # Not as bytes and shades: the tiles that pad it are zeros, and not black.
        return self.split("image", self._processor([[image]], return_tensors="pt"))[0]

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        tiles, side = self._vision.max_num_tiles, self._vision.image_size
        pixels = checked(tensors, "pixel_values", (1, None, tiles, 3, side, side))[0]
        shapes = checked(tensors, "aspect_ratio_ids", (1, len(pixels)), whole=True)[0]
        masks = checked(tensors, "aspect_ratio_mask", (1, len(pixels), tiles), whole=True)[0]
        if not 0 <= shapes.min() <= shapes.max() <= self._vision.max_aspect_ratio_id:
            raise InvalidRequest(f"aspect_ratio_ids go up to {self._vision.max_aspect_ratio_id}")
        items = []
        for own, shape, mask in zip(pixels, shapes, masks, strict=True):
            if not (real := int(mask.sum())) or not mask.equal((torch.arange(tiles) < real).long()):
                raise InvalidRequest("aspect_ratio_mask must be ones and then zeros")
            kept = {"pixel_values": own, "aspect_ratio_ids": shape[None], "aspect_ratio_mask": mask}
            items.append(
                Item(kept, [self.markers["image"]], None, {"rows": real * self._tile_rows})
            )
        return items

    def arrange(self, prompt: Spliced, options: Options) -> Spliced:
        if not prompt.items:
            return prompt
        rows = self._vision.max_num_tiles * self._tile_rows
        return replace(prompt, layout=_layout(prompt.items, rows))


def _layout(items: list[Placed], item_rows: int) -> MediaLayout:
    """A view is one range that starts a page. So all the real rows come first and then all that
    pad, and each later group of pictures has its real rows again."""
    runs: list[Run] = []

    def add(item: Placed, first_row: int, stop_row: int, start: int) -> int:
        if first_row < stop_row:
            runs.append(Run(start, start + stop_row - first_row, item.digest, first_row))
        return start + stop_row - first_row

    end = 0
    for item in items:
        end = add(item, 0, item.facts["rows"], end)
    for item in items:
        end = add(item, item.facts["rows"], item_rows, end)

    views = [View(0, 0, end, is_ahead=True)] if items[0].start else []
    first = stop = 0
    for before, item in zip([None, *items], items, strict=False):
        if before and before.stop != item.start:
            first = stop = _aligned(end)
        if first:
            end = add(item, 0, item.facts["rows"], stop)
        stop += item.facts["rows"]
        views.append(View(item.start, first, stop))

    cross_prefix = _aligned(end)
    shifted = tuple(view._replace(token=cross_prefix + view.token) for view in views)
    return MediaLayout(
        tuple(runs), first_placed=cross_prefix, cross_prefix=cross_prefix, views=shifted
    )


def _aligned(tokens: int) -> int:
    return -(-tokens // CROSS_PREFIX_ALIGNMENT) * CROSS_PREFIX_ALIGNMENT
