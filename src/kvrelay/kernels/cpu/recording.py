"""The CPU's counterpart of a CUDA graph: a list of C calls over buffers that stay put."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = tuple[Callable[..., None], tuple[Any, ...]]


class ActivationPool:
    """Memory for the activations of recorded steps, which is never given back.

    A block is reused as soon as its tensor is dropped. Replays run one at a time and in the
    recorded order, so they reuse it at the same points, and every layer works in the same few
    cache-warm blocks.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, rows: int, width: int) -> Tensor:
        capacity = 1 << (rows * width - 1).bit_length()
        free = self._free[capacity]
        block = free.pop() if free else torch.empty(capacity).numpy()
        loan = block[: rows * width].reshape(rows, width)
        weakref.finalize(loan, free.append, block)
        return torch.from_numpy(loan)


def run_calls(calls: list[Call]) -> None:
    if torch._C._autograd._profiler_enabled():  # which cannot see C calls by itself
        for kernel, arguments in calls:
            with torch.profiler.record_function(f"kvrelay::{kernel.__name__}"):
                kernel(*arguments)
    else:
        for kernel, arguments in calls:
            kernel(*arguments)
