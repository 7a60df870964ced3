"""GLM-Image. Source pictures lie between a start and an end token. Target grids have no pixels:
they give the positions of the tokens to be generated, the last grid's first."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers import AutoConfig

from kvrelay.core.media_tensors import Shades
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.media import Modality
from kvrelay_router.multimodal.preprocess.families import grids
from kvrelay_router.multimodal.preprocess.families.family import (
    Item,
    Preprocessor,
    load_image_processor,
)
from kvrelay_router.multimodal.splicing import Options, Spliced

Shape = list[int]  # height and width, in tokens

_TOKEN_PIXELS = 32  # the side of what one generated token becomes
_PREVIEW_SIDE = 16  # tokens, if it were square
_ANNOUNCEMENT_TOKENS = 64  # at most
_MAX_GRIDS = 256  # targets have no pixels, so no other limit counts them
_DEFAULT_TARGET = {"target_h": 1152, "target_w": 768}


class GlmImage(Preprocessor):
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self._config = AutoConfig.from_pretrained(folder)
        self.markers = {"image": self._config.image_token_id}
        # As published, the processor's files lie with the tokenizer's, in a folder of their own.
        has_own = any(folder.glob("*processor_config.json"))
        self._processor = load_image_processor(folder if has_own else Path(tokenizer.name_or_path))
        self._tokenizer = tokenizer

    def image(self, image: Image, several: bool, options: Options) -> Item:
        return self._item(grids.resized_picture(self._processor, image, self._processor.size))

    def split(self, kind: Modality, tensors: Mapping[str, Tensor]) -> list[Item]:
        """The first grids are those that the pixels fill. The others become one empty item."""
        shapes = grids.checked_grids(tensors, "image_grid_thw", 1)
        if len(shapes) > _MAX_GRIDS:
            raise InvalidRequest(f"image_grid_thw may have at most {_MAX_GRIDS} rows")
        if any(steps != 1 for steps, _, _ in shapes):
            raise InvalidRequest("each row of image_grid_thw must start with 1")
        items = []
        if (pixels := tensors.get("pixel_values")) is not None:
            filled = accumulate(height * width for _, height, width in shapes)
            count = sum(patches <= sum(pixels.shape[:1]) for patches in filled) or 1
            frames = grids.frames_of(tensors, "pixel_values", shapes[:count], self._processor)
            items, shapes = [self._item(each) for each in frames], shapes[count:]
        if shapes:
            items.append(Item({}, [], None, {"grids": [shape[1:] for shape in shapes]}))
        return items

    def arrange(self, prompt: Spliced, options: Options) -> Spliced:
        pictures = [item for item in prompt.items if item.start < item.stop]
        shapes = [item.facts["shape"] for item in pictures]
        given = [shape for item in prompt.items for shape in item.facts.get("grids", ())]
        tokens = prompt.tokens
        is_announced = tokens[-1:] == [self._config.image_start_token_id]
        if (given or is_announced) and _DEFAULT_TARGET.keys() & options.keys():
            raise InvalidRequest("target_h and target_w are for a prompt with no target grids")
        if len(given) > len(shapes) and given[: len(shapes)] == shapes:
            given = given[len(shapes) :]  # the list names the source pictures too
        if is_announced:
            given = given or self._announced(tokens)
        else:
            given = given or self._targets(options, with_preview=not pictures)
            sources = tokens.count(self._config.image_end_token_id)
            tokens = tokens + self._announcement((shapes + given)[sources:])
        placed = self._placed(tokens, shapes + given)
        if not {item.start for item in pictures} <= {grid.start for grid in placed}:
            raise InvalidRequest(
                "a source picture must lie between the image's start and end tokens"
            )
        return replace(prompt, tokens=tokens, layout=grids.with_positions(prompt.layout, placed))

    def _item(self, frames: Tensor | Shades) -> Item:
        sides = (frames.pixels if isinstance(frames, Shades) else frames).shape[2:]
        shape = [side // self._processor.patch_size for side in sides]
        marker = self.markers["image"]
        return Item({"frames": frames}, [marker] * math.prod(shape), marker, {"shape": shape})

    def _targets(self, options: Options, with_preview: bool) -> list[Shape]:
        height, width = (
            grids.whole_option(options, name, _TOKEN_PIXELS, default) // _TOKEN_PIXELS
            for name, default in _DEFAULT_TARGET.items()
        )
        ratio = height / width
        preview = [int(math.sqrt(each) * _PREVIEW_SIDE) for each in (ratio, 1 / ratio)]
        if not min(preview):
            raise InvalidRequest("target_h and target_w are too far apart", "target_h")
        return [[height, width], preview] if with_preview else [[height, width]]

    def _announcement(self, targets: list[Shape]) -> list[int]:
        """The end of a prompt, as transformers' processor writes it."""
        tokenizer = self._tokenizer
        sizes = (f"{tokenizer.grid_bos_token}{h} {w}{tokenizer.grid_eos_token}" for h, w in targets)
        ids: list[int] = tokenizer.encode(
            "".join(sizes) + tokenizer.bos_token, add_special_tokens=False
        )
        return ids

    def _announced(self, tokens: list[int]) -> list[Shape]:
        """The reverse of `_announcement`."""
        tokenizer = self._tokenizer
        opening, closing = map(re.escape, (tokenizer.grid_bos_token, tokenizer.grid_eos_token))
        size = f"{opening} ?([1-9][0-9]{{0,3}}) +([1-9][0-9]{{0,3}}) ?{closing} ?"
        ending = re.search(f"({size})+$", tokenizer.decode(tokens[-_ANNOUNCEMENT_TOKENS:-1]))
        if ending is None:
            raise InvalidRequest(
                "the prompt starts its target picture without giving a size: send the grids as "
                "image_grid_thw in image_data"
            )
        return [[int(height), int(width)] for height, width in re.findall(size, ending[0])]

    def _placed(self, tokens: list[int], shapes: list[Shape]) -> list[grids.Grid]:
        """The first shapes are those of the prompt's own pictures, which may be given as codes."""
        config, context = self._config, self._config.text_config.max_position_embeddings
        starts = [at + 1 for at, token in enumerate(tokens) if token == config.image_start_token_id]
        ends = [at for at, token in enumerate(tokens) if token == config.image_end_token_id]
        if len(shapes) <= len(ends):
            raise InvalidRequest(
                f"the prompt has {len(ends)} pictures, which leaves no target grid"
            )
        if (total := sum(map(math.prod, shapes))) > context:
            raise InvalidRequest(
                f"the grids have {total} tokens, and the model's context {context}"
            )
        placed = [
            grids.Grid(start, height, width)
            for start, (height, width) in zip(starts[: len(ends)], shapes, strict=False)
        ]
        is_nested = any(end > start for end, start in zip(ends, starts[1:], strict=False))
        if [grid.stop for grid in placed] != ends or is_nested:
            raise InvalidRequest("the pictures between start and end tokens do not fit their grids")
        start = len(tokens)
        for height, width in reversed(shapes[len(ends) :]):
            placed.append(grids.Grid(start, height, width))
            start = placed[-1].stop
        return placed
