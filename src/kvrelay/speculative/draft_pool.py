"""The memory of a proposer's KV: a companion to each page of the pool, held whole by rank 0."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.memory import zeroed_bytes

_ALIGNMENT = 256


class DraftLayout(NamedTuple):
    """A page holds each layer's KV as `[kv_head, k/v, token, dim]`, and then any hidden state.
    Layers with a window keep every token too."""

    offsets: dict[int, int]  # in bytes, by layer
    state_offset: int
    page_bytes: int

    @classmethod
    def of(
        cls, spec: DecoderSpec, kernels: Kernels[Any], page_size: int, keeps_state: bool
    ) -> "DraftLayout":
        offsets: dict[int, int] = {}
        end = 0
        for layer in range(spec.layers):
            shape = spec.kv_shape(layer)
            if shape.source is not None:
                offsets[layer] = offsets[shape.source]
            elif shape.heads:
                offsets[layer] = end
                items = shape.heads * shape.planes * page_size * shape.dim
                end += _aligned(items * kernels.kv_dtype.itemsize)
        state_bytes = keeps_state * spec.hidden_size * kernels.activation_dtype.itemsize
        return cls(offsets, end, end + _aligned(state_bytes))


class DraftPool:
    """Transfers and the host tier move it as a pool of its own, which has one head."""

    def __init__(
        self,
        draft_id: str,
        spec: DecoderSpec,
        kernels: Kernels[Any],
        layout: DraftLayout,
        pages: int,
        page_size: int,
    ) -> None:
        self.draft_id = draft_id
        self.pages = pages
        self.heads = range(1)
        self.head_bytes = self.page_bytes = layout.page_bytes
        # Two pages that no sequence has: one stays zero, and one takes writes that are not wanted.
        self.zero_page, self.spare_page = pages, pages + 1
        memory = zeroed_bytes((pages + 2) * layout.page_bytes, kernels.device).view(pages + 2, -1)
        self.raw = memory[:pages, None]

        def part(offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
            columns = memory[:, offset : offset + math.prod(shape) * dtype.itemsize]
            return torch.unflatten(columns.view(dtype), 1, shape)

        self.layers: list[Any] = [None] * spec.layers
        for layer, offset in layout.offsets.items():
            heads, planes, dim, *_ = spec.kv_shape(layer)
            self.layers[layer] = part(offset, kernels.kv_dtype, heads, planes, page_size, dim)
        # By page: the model's hidden state at the last token that the page has so far.
        width = spec.hidden_size * (layout.state_offset < layout.page_bytes)
        self.states = part(layout.state_offset, kernels.activation_dtype, width)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
