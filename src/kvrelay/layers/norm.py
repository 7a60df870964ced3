"""The norms between blocks, each with the residual addition before it."""

from torch import Tensor

from kvrelay.config.model_spec import DecoderSpec
from kvrelay.loader.reader import WeightReader
from kvrelay.loader.weight_loader import WeightLoader


class Norm:
    def __init__(self, loader: WeightLoader, module: str, size: int = 0) -> None:
        spec, size = loader.spec, size or loader.spec.hidden_size
        self._kernels = loader.kernels
        self._eps, self._centered = spec.norm_eps, spec.norm.centered
        self._gain = loader.floats(lambda reader: read_gain(reader, spec, module, size))
        self._bias = None
        if spec.norm.has_bias:
            self._bias = loader.floats(lambda reader: reader.vector(module, "bias", size))

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to `residual` in place, and return the norm of that."""
        return self._kernels.add_norm(
            residual, update, self._gain, self._eps, self._centered, self._bias
        )


def read_gain(reader: WeightReader, spec: DecoderSpec, module: str, *shape: int) -> Tensor:
    return reader.vector(module, spec.norm.gain_name, *shape).float() + spec.norm.gain_offset


def row_sums(x: Tensor) -> Tensor:
    """Adds halves in place, because the order of `sum` may depend on the number of rows."""
    while (width := x.shape[1]) > 1:
        x[:, : width // 2] += x[:, -(width // 2) :]
        x = x[:, : -(width // 2)]
    return x
