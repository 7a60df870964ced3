"""Quantized experts that share their tensors, each of which has the experts on its first axis."""

import math
from dataclasses import dataclass

from torch import Tensor

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.dummy import DummyCheckpoint
from kvrelay.loader.quantization.stored_module import StoredModule

_CODES = ("", "_blocks", ".weight", ".weight_packed")  # what writers add to the name of the floats


def find_codes(source: Checkpoint | DummyCheckpoint, name: str) -> str:
    """The tensor that stands for the fused floats `name`, which is that name if there is none."""
    return next((name + suffix for suffix in _CODES if name + suffix in source), name)


@dataclass(frozen=True, kw_only=True)
class FusedModule(StoredModule):
    """One expert's share, under the names and shapes that a module of its own would have."""

    number: int
    count: int
    is_transposed: bool  # its codes and scales have the inputs first
    wholes: dict[str, Tensor]  # those read so far, shared by the layer's experts

    def full_name(self, tensor: str) -> str:
        """A `weight_scale_inv` is `_weight_scale_inv`, `.weight_scale_inv` or `_scale_inv`."""
        suffixes = (f"_{tensor}", f".{tensor}", f"_{tensor}".removeprefix("_weight"))
        names = [self.name + suffix for suffix in suffixes]
        return next((name for name in names if name in self.source), names[0])

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        shape = super().shape_of(tensor)
        return shape if self._is_shared(tensor) else self._oriented(shape[1:])

    def read(self, tensor: str, dtype: str | None, *shape: int) -> Tensor:
        if self._is_shared(tensor):
            return super().read(tensor, dtype, *shape)
        if (name := self.full_name(tensor)) not in self.wholes:
            self.wholes[name] = super().read(tensor, dtype, self.count, *self._oriented(shape))
        own = self.wholes[name][self.number]
        return own.T if self.is_transposed and own.dim() == 2 else own

    def _is_shared(self, tensor: str) -> bool:
        """ModelOpt gives all the experts one scale."""
        return math.prod(super().shape_of(tensor)) == 1

    def _oriented(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if self.is_transposed and len(shape) == 2 else shape
