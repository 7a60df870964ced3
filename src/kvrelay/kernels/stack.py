"""Matrices of one shape that a kernel chooses among: a layer's experts, or one for each head."""

from typing import Generic, Protocol

from torch import Tensor

from kvrelay.kernels.interface import Kernels, Weight
from kvrelay.kernels.quantized import Matrix


class Stack(Protocol):
    def write(self, index: int, matrix: Matrix, bias: Tensor | None = None) -> None:
        """In order at first. Later writes are in place, where captured steps will find them."""


class WeightList(Generic[Weight]):
    """A stack of a back end's ordinary weights."""

    def __init__(self, kernels: Kernels[Weight]) -> None:
        self._kernels = kernels
        self.weights: list[Weight] = []

    def write(self, index: int, matrix: Matrix, bias: Tensor | None = None) -> None:
        if index < len(self.weights):
            self._kernels.overwrite(self.weights[index], matrix, bias)
        else:
            self.weights.append(self._kernels.pack(matrix, bias))
