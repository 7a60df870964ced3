"""The one native decoder. It is written in kernel calls alone, so that a step can be replayed."""

from collections.abc import Callable, Sequence
from typing import Generic

from torch import Tensor

from kvrelay.kernels.interface import AttentionShape, Batch, Kernels, Weight
from kvrelay.models.collectives import Collectives
from kvrelay.models.rotary import rotary_table
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.weights import TensorSource, load_weights


class Decoder(Generic[Weight]):
    """One rank's part of the model. `collectives` is None when that is all of it."""

    def __init__(
        self,
        spec: DecoderSpec,
        source: TensorSource,
        kernels: Kernels[Weight],
        shard: Shard,
        collectives: Collectives | None,
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.shard = shard
        self.collectives = collectives
        self.kv_heads = shard.kv_heads(spec.kv_heads)
        self.weights = load_weights(source, spec, shard, kernels)
        self._scale = spec.head_dim**-0.5
        table = rotary_table(spec.rotary, spec.head_dim, spec.context_length)
        self._rotary = table.to(kernels.device)

    def attention_shapes(self, page_size: int) -> list[AttentionShape]:
        heads, dim = len(self.shard.part(self.spec.heads)), self.spec.head_dim
        return [
            AttentionShape(heads, len(self.kv_heads), dim, page_size, self._scale, window)
            for window in dict.fromkeys(self.spec.windows)
        ]

    def forward(
        self,
        batch: Batch,
        kv_layers: Sequence[Tensor],
        logit_rows: Tensor | None,
        on_layer: Callable[[], None],
    ) -> Tensor | None:
        """Store every row's KV, and return this rank's logits for `logit_rows` (None: all rows).

        With no rows asked for, it stops at the last layer's KV and returns nothing.
        """
        kernels, spec, weights = self.kernels, self.spec, self.weights
        kv_only = logit_rows is not None and len(logit_rows) == 0

        residual = kernels.embed(weights.embedding, batch.tokens)
        update = None
        for layer, kv, window in zip(weights.layers, kv_layers, spec.windows, strict=True):
            on_layer()
            x = kernels.add_norm(residual, update, layer.attention_norm, spec.norm_eps)
            x = kernels.rotate_and_store(kernels.linear(x, layer.qkv), self._rotary, kv, batch)
            if kv_only and layer is weights.layers[-1]:
                return None
            x = kernels.attention(x, kv, batch, self._scale, window)
            update = self._summed(kernels.linear(x, layer.output))
            x = kernels.add_norm(residual, update, layer.mlp_norm, spec.norm_eps)
            x = kernels.gated_activation(kernels.linear(x, layer.gate_up))
            update = self._summed(kernels.linear(x, layer.down))

        x = kernels.add_norm(residual, update, weights.final_norm, spec.norm_eps)
        return kernels.linear(x if logit_rows is None else x[logit_rows], weights.head)

    def _summed(self, x: Tensor) -> Tensor:
        if self.collectives:
            self.kernels.apply_in_place(self.collectives.sum_in_place, x)
        return x
