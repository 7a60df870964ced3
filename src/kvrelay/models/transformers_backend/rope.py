"""Transformers picks one set of angles for a whole step, by its furthest position. Here each row
gets the set of its own sequence, and no step leaves a trace in the model."""

import copy
import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvrelay.config.rope import LENGTH_DEPENDENT
from kvrelay.kernels.batch import ForwardBatch


class RopeSelector:
    def __init__(self, model: Any, threshold: int, device: torch.device) -> None:
        self._threshold = threshold
        self._is_long = torch.tensor(False, device=device)  # for each row of the step
        for module in model.modules():
            if getattr(module, "rope_type", None) not in LENGTH_DEPENDENT:
                continue
            if threshold:
                long = copy.deepcopy(module)
                _freeze(long, threshold + 1, device)
                module.register_forward_hook(functools.partial(self._mix, long), with_kwargs=True)
            _freeze(module, 1, device)

    def select(self, batch: ForwardBatch) -> ForwardBatch:
        """For the next pass. Returns the batch without the offset that marks the long rows."""
        if not self._threshold:
            return batch
        is_long = batch.positions >= self._threshold
        self._is_long = is_long[:, None]
        positions = torch.where(is_long, batch.positions - self._threshold, batch.positions)
        return replace(batch, positions=positions)

    def _mix(
        self, long: Any, module: Any, args: Any, kwargs: Any, short: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, ...]:
        """The cosines and the sines, each `[1, row, dim]`."""
        pairs = zip(long(*args, **kwargs), short, strict=True)
        return tuple(torch.where(self._is_long, of_long, of_short) for of_long, of_short in pairs)


def _freeze(module: Any, length: int, device: torch.device) -> None:
    """Make a rotary module keep the frequencies that it takes for a sequence of `length`."""
    module(torch.empty(0, device=device), torch.tensor([[length - 1]], device=device))
    module.rope_type = "default"
