"""The dense feed-forward block."""

from dataclasses import dataclass

from torch import Tensor

from kvrelay.kernels.interface import Batch
from kvrelay.models.layout import Axis, Projection
from kvrelay.models.loader import Loader
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec


@dataclass(frozen=True)
class DenseMlpSpec:
    size: int | None = None  # if not the decoder's `mlp_size`
    module: str = "mlp"

    def projections(self, spec: DecoderSpec, shard: Shard, layer: int) -> list[Projection]:
        size, block = self.size or spec.mlp_size, f"layers.{layer}.{self.module}"
        hidden, inner = Axis.whole(spec.hidden_size), Axis(size, shard.part(size))
        widening = ("gate_proj", "up_proj") if spec.gated else ("up_proj",)
        return [
            Projection(hidden, {f"{block}.{name}": inner for name in widening}, spec.mlp_bias),
            Projection(inner, {f"{block}.down_proj": hidden}, spec.mlp_bias),
        ]

    def build(self, loader: Loader, layer: int) -> "DenseMlp":
        return DenseMlp(self, loader, layer)


class DenseMlp:
    def __init__(self, own: DenseMlpSpec, loader: Loader, layer: int) -> None:
        self._kernels, self._kind = loader.kernels, loader.spec.activation
        self._is_gated = loader.spec.gated
        self._up, self._down = map(loader.linear, own.projections(loader.spec, loader.shard, layer))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self._is_gated:
            return self._down(self._up.gated(x, batch, self._kind), batch)
        return self._down(self._kernels.activation(self._up(x, batch), self._kind), batch)
