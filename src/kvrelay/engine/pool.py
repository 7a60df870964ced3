"""The memory of the KV pages."""

import math
from typing import Any

import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.memory import mapped_bytes
from kvrelay.machine import usable_memory
from kvrelay.models.decoder import Decoder
from kvrelay.models.spec import DecoderSpec
from kvrelay.settings import EngineSettings

_CPU_POOL_SHARE = 0.1
_GPU_STATIC_SHARE = 0.8


class KvPool:
    """`[page, kv_head, layer, k/v, token, dim]`: a page is one contiguous range to transfer."""

    def __init__(
        self, spec: DecoderSpec, kernels: Kernels[Any], pages: int, page_size: int
    ) -> None:
        shape = _page_shape(spec, page_size)
        self.pages = pages
        self.page_size = page_size
        self.page_bytes = math.prod(shape) * kernels.kv_dtype.itemsize
        if kernels.device.type == "cpu":
            memory = mapped_bytes(pages * self.page_bytes)
        else:
            memory = torch.zeros(pages * self.page_bytes, dtype=torch.uint8, device=kernels.device)
        self.raw = memory.view(pages, self.page_bytes)
        self.layers = memory.view(kernels.kv_dtype).view(pages, *shape).unbind(2)


def pool_pages(decoder: Decoder[Any], settings: EngineSettings) -> int:
    """How many pages the flags, or else the memory, allow."""
    device, weights = decoder.kernels.device, decoder.weights.size
    page_bytes = math.prod(_page_shape(decoder.spec, settings.page_size))
    page_bytes *= decoder.kernels.kv_dtype.itemsize
    memory = usable_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    if settings.max_total_tokens is not None:
        pages = -(-settings.max_total_tokens // settings.page_size)
        if weights + pages * page_bytes > memory:
            raise SetupError(
                f"A KV pool of {pages * page_bytes / 1e9:.1f} GB does not fit in "
                f"{memory / 1e9:.1f} GB of memory beside the weights: lower --max-total-tokens."
            )
        return pages
    if settings.mem_fraction_static is None and device.type == "cpu":
        room = memory * _CPU_POOL_SHARE
    else:
        room = memory * (settings.mem_fraction_static or _GPU_STATIC_SHARE) - weights
    if room < page_bytes:
        raise SetupError("The weights leave no room for KV pages: raise --mem-fraction-static.")
    return int(room // page_bytes)


def _page_shape(spec: DecoderSpec, page_size: int) -> tuple[int, ...]:
    return (spec.kv_heads, spec.layers, 2, page_size, spec.head_dim)
