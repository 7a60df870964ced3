"""The memory of one rank's KV pages."""

import math
from typing import Any

import torch

from kvrelay.kernels.devices import fence
from kvrelay.kernels.memory import mapped_bytes
from kvrelay.models.decoder import Decoder


class KvPool:
    """`[page, kv_head, layer, k/v, token, dim]`: a run of a page's heads is one range of bytes.

    Under latent attention there is one head, and one entry for a token instead of key and value.
    """

    def __init__(self, decoder: Decoder[Any], pages: int, page_size: int) -> None:
        spec, device, dtype = decoder.spec, decoder.kernels.device, decoder.kernels.kv_dtype
        planes, dim = spec.kv_shape(0)[1:3]  # the pool gives every layer the same
        head_shape = (spec.layers, planes, page_size, dim)
        self.pages = pages
        self.page_size = page_size
        self.heads = decoder.shard.kv_heads(spec.kv_heads)
        self.head_bytes = math.prod(head_shape) * dtype.itemsize
        self.page_bytes = self.head_bytes * len(self.heads)
        if device.type == "cpu":
            memory = mapped_bytes(pages * self.page_bytes)
        else:
            memory = torch.zeros(pages * self.page_bytes, dtype=torch.uint8, device=device)
            fence(device)()  # RDMA is not ordered with the stream, and must not race the zeros
        self.raw = memory.view(pages, len(self.heads), self.head_bytes)
        self.layers = memory.view(dtype).view(pages, len(self.heads), *head_shape).unbind(2)
