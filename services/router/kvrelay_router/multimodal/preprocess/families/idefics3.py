"""Idefics3 and SmolVLM: an image is a grid of tiles, then the whole of it as one more tile."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from kvrelay.config.hf_config import read_optional_json
from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families.family import (
    Item,
    Preprocessor,
    checked,
    load_image_processor,
)
from kvrelay_router.multimodal.preprocess.families.shading import AS_BYTES, shaded
from kvrelay_router.multimodal.splicing import Options

_MARKER, _EDGE = "<image>", "<fake_token_around_image>"
_TILE_ROWS = 169  # unless the processor's file says otherwise


class Idefics3(Preprocessor):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._processor = processor = load_image_processor(folder)
        self.markers = {"image": tokenizer.convert_tokens_to_ids(_MARKER)}
        config = read_optional_json(folder / "processor_config.json")
        self._tile_rows: int = config.get("image_seq_len", _TILE_ROWS)
        self._tile_side: int = processor.max_image_size["longest_edge"]

    def image(self, image: Image, several: bool, options: Options) -> Item:
        output = self._processor([[image]], **AS_BYTES, do_pad=False, return_row_col_info=True)
        tiles = shaded(np.stack(output["pixel_values"][0]), self._processor)
        return self._item(tiles, output["rows"][0][0], output["cols"][0][0])

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        side = self._tile_side
        tiles = checked(tensors, "pixel_values", (1, None, 3, side, side))[0]
        if "pixel_attention_mask" in tensors and not tensors["pixel_attention_mask"].all():
            raise InvalidRequest("pixel_attention_mask has padding: process each prompt alone")
        grids = [grid if all(grid) else (0, 0) for grid in self._grids(tensors, len(tiles))]
        counts = [rows * columns + 1 for rows, columns in grids]
        if sum(counts) != len(tiles) or min(map(min, grids)) < 0:
            raise InvalidRequest(f"rows and cols do not describe {len(tiles)} tiles")
        return [
            self._item(one, *grid) for one, grid in zip(tiles.split(counts), grids, strict=True)
        ]

    def _grids(self, tensors: Mapping[str, Tensor], tiles: int) -> list[tuple[int, int]]:
        """The image processor gives `rows` and `cols`. The whole processor drops them."""
        if "rows" in tensors:
            rows = checked(tensors, "rows", (1, None), whole=True)[0].tolist()
            columns = checked(tensors, "cols", (1, len(rows)), whole=True)[0].tolist()
            return list(zip(rows, columns, strict=True))
        if "input_ids" in tensors:
            ids = checked(tensors, "input_ids", (1, None), whole=True)[0].tolist()
            if grids := self._grids_named(self._tokenizer.decode(ids)):
                return grids
        if tiles == 1 or not self._processor.do_image_splitting:
            return [(0, 0)] * tiles
        raise InvalidRequest("the processor's output needs input_ids, or rows and cols")

    @staticmethod
    def _grids_named(text: str) -> list[tuple[int, int]]:
        """A tile's label follows an edge, and an image's last label gives its grid."""
        grids, last = [], (0, 0)
        for row, column in re.findall(rf"{_EDGE}<(?:row_(\d+)_col_(\d+)|global-img)>", text):
            if not row:
                grids.append(last)
            last = (int(row or 0), int(column or 0))
        return grids

    def _item(self, tiles: Tensor | Shades, rows: int, columns: int) -> Item:
        def tile(label: str) -> str:
            return f"{_EDGE}<{label}>{_MARKER * self._tile_rows}"

        lines = [
            "".join(tile(f"row_{row + 1}_col_{column + 1}") for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" * bool(lines) + tile("global-img") + _EDGE
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return Item({"pixel_values": tiles}, tokens, self.markers["image"])
