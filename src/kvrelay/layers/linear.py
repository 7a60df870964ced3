"""A linear layer, with the LoRA adapter of each row added to its output."""

import functools

from torch import Tensor

from kvrelay.config.layer_specs import Activation
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.loader.projection import Projection
from kvrelay.loader.weight_loader import WeightLoader


class Linear:
    def __init__(
        self, loader: WeightLoader, projection: Projection, quantized: bool = True
    ) -> None:
        self.kernels = loader.kernels
        self.weight = loader.matrix(projection, quantized)
        self.low_rank = functools.partial(loader.low_ranks, projection.name)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        y = self.kernels.linear(x, self.weight)
        if batch.adapters is not None and (update := self.low_rank()):
            self.kernels.add_low_rank(y, x, update, batch.adapters)
        return y

    def gated(self, x: Tensor, batch: ForwardBatch, kind: Activation) -> Tensor:
        """For stacked gate and up projections: the activation of the first, times the second."""
        if batch.adapters is None:
            return self.kernels.gated_linear(x, self.weight, kind)
        return self.kernels.gated_activation(self(x, batch), kind)
