"""The memory of one rank's pages, and each layer's view of it."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from kvrelay.config.cache_layout import Cells, KvPlace, StatePlace, cache_layout
from kvrelay.config.recurrent_specs import StateShape
from kvrelay.kernels.memory import zeroed_bytes
from kvrelay.kernels.recurrent import LayerState, StateCells
from kvrelay.models.decoder import Decoder


class PageMemory(Protocol):
    """What transfers and the host tier need of a pool."""

    draft_id: str  # empty, unless it holds a proposer's KV
    raw: Tensor  # bytes, as `[page, head, bytes]`
    pages: int
    heads: range
    head_bytes: int
    page_bytes: int


class KvPool:
    """`[page, head, bytes]`: a run of a page's heads is one range of bytes.

    These heads are the slices of `config/cache_layout.py`. With one cache group they are the KV
    heads, and each holds `[layer, k/v, token, dim]`.
    """

    draft_id = ""

    def __init__(self, decoder: Decoder[Any], pages: int, page_size: int) -> None:
        spec, shard, kernels = decoder.spec, decoder.shard, decoder.kernels
        self.layout = cache_layout(spec, page_size, kernels.kv_dtype.itemsize, shard.ranks)
        self.pages = pages
        self.page_size = page_size
        self.heads = shard.kv_heads(self.layout.slices)
        self.head_bytes = self.layout.slice_bytes
        self.page_bytes = self.head_bytes * len(self.heads)
        memory = zeroed_bytes(pages * self.page_bytes, kernels.device)
        self.raw = memory.view(pages, len(self.heads), self.head_bytes)
        # A view of KV, a `LayerState`, or None for a layer that keeps nothing.
        self.layers: list[Any] = []
        for layer, place in enumerate(self.layout.places):
            if isinstance(place, KvPlace):
                heads = len(shard.kv_heads(place.shape.heads))
                self.layers.append(self._kv_view(place, heads, kernels.kv_dtype))
            elif isinstance(place, StatePlace):
                self.layers.append(self._layer_state(place, spec.state_shapes[layer]))
            else:
                self.layers.append(None)

    def _kv_view(self, place: KvPlace, heads: int, dtype: torch.dtype) -> Tensor:
        shape = (place.shape.planes, self.page_size, place.shape.dim)
        first = place.offset // dtype.itemsize
        by_head = self.raw.view(self.pages, heads, -1).view(dtype)
        return torch.unflatten(by_head[:, :, first : first + math.prod(shape)], 2, shape)

    def _layer_state(self, place: StatePlace, shape: StateShape) -> LayerState:
        memory = self.raw.view(self.pages, -1).view(torch.float32)
        # Channels go part by part, and each slice holds its share of every part.
        channels = place.convolution.items // (shape.taps - 1)
        shares = [
            max(1, x.number // self.layout.slices) * x.dim // channels for x in shape.channels
        ]
        parts = self._addresses(place.convolution).split(shares, dim=1)
        convolution = torch.cat([part.flatten(0, 1) for part in parts]).to(memory.device)
        if place.matrices is None:
            return LayerState(StateCells(memory, convolution), None)
        matrices = self._addresses(place.matrices).flatten(0, 1).to(memory.device)
        return LayerState(StateCells(memory, convolution), StateCells(memory, matrices))

    def _addresses(self, cells: Cells) -> Tensor:
        """`[slice, cell, 2]`, as `StateCells.cells` has them."""
        slice_items = self.head_bytes // torch.float32.itemsize
        number, per_page = cells.first + torch.arange(cells.per_slice), slice_items // cells.items
        items = (
            number % per_page * cells.items + torch.arange(len(self.heads))[:, None] * slice_items
        )
        pages = (cells.first_page + number // per_page).expand_as(items)
        return torch.stack([pages, items], dim=2).int()
