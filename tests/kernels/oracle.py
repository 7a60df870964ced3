"""`reference`, given the inputs that a back end's products really see."""

from typing import Any

from torch import Tensor

from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.reference.backend import DenseWeight, ReferenceKernels


class RoundingReference(ReferenceKernels):
    def linear(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return super().linear(x.bfloat16().float(), weight)


def oracle_type(kernels: Kernels[Any]) -> type[ReferenceKernels]:
    """For matrices that are not quantized."""
    rounds = getattr(kernels, "multiplies_in_bfloat16", False)
    return RoundingReference if rounds else ReferenceKernels
