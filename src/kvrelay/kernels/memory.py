"""Large, long-lived tensors."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from kvrelay.kernels.devices import fence

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20


def mapped_bytes(size: int) -> Tensor:
    """Zeros that take memory only once written, on huge pages: streaming them misses no TLB."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    return whole[-whole.data_ptr() % _HUGE_PAGE :][:size]


def zeroed_bytes(size: int, device: torch.device) -> Tensor:
    """For a pool that peers will write to."""
    if device.type == "cpu":
        return mapped_bytes(size)
    memory = torch.zeros(size, dtype=torch.uint8, device=device)
    fence(device)()  # RDMA is not ordered with the stream, and must not race the zeros
    return memory


class Slabs:
    """Carves zeroed tensors out of `mapped_bytes` end to end, so that small ones waste no page."""

    def __init__(self) -> None:
        self.taken = 0  # bytes
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = mapped_bytes(max(size, _SLAB))
        tensor = self._rest[:size].view(dtype).view(shape)
        self._rest = self._rest[size + -size % 64 :]
        self.taken += size
        return tensor
