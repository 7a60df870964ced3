"""Steps as a runner presents them: in static device buffers, with a copy on the host."""

from dataclasses import replace

import torch

from kvrelay.core.step_arrays import STEP_ARRAYS
from kvrelay.kernels.interface import AttentionShape
from tests.kernels.triton.steps import Shape

CPU = torch.device("cpu")
SMALL = Shape(heads=4, kv_heads=2, dim=64, page_size=16)


def attention_shape(shape=SMALL, window=None, soft_cap=None):
    return AttentionShape(*shape, scale=0.2, window=window, soft_cap=soft_cap)


class StaticBuffers:
    def __init__(self, device=CPU):
        self._buffers = {
            name: torch.zeros(1024, dtype=torch.int32, device=device) for name in STEP_ARRAYS
        }

    def load(self, host):
        views = {
            name: buffer[: len(getattr(host, name))].copy_(getattr(host, name))
            for name, buffer in self._buffers.items()
        }
        return replace(host, **views | {"pages": self._buffers["pages"]})
