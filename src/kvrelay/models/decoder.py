"""The one native decoder. It is written in kernel calls alone, so that a step can be replayed."""

from collections.abc import Callable, Sequence
from typing import Generic

from torch import Tensor

from kvrelay.kernels.interface import Batch, Kernels, Weight
from kvrelay.models.rotary import rotary_table
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.weights import DecoderWeights


class Decoder(Generic[Weight]):
    def __init__(
        self, spec: DecoderSpec, weights: DecoderWeights[Weight], kernels: Kernels[Weight]
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.kernels = kernels
        table = rotary_table(spec.rotary, spec.head_dim, spec.context_length)
        self._rotary = table.to(kernels.device)

    def forward(
        self,
        batch: Batch,
        kv_layers: Sequence[Tensor],
        logit_rows: Tensor | None,
        on_layer: Callable[[], None],
    ) -> Tensor | None:
        """Store every row's KV, and return the logits of `logit_rows` (None: of every row).

        With no rows asked for, it stops at the last layer's KV and returns nothing.
        """
        kernels, spec, weights = self.kernels, self.spec, self.weights
        kv_only = logit_rows is not None and len(logit_rows) == 0
        scale = spec.head_dim**-0.5

        residual = kernels.embed(weights.embedding, batch.tokens)
        update = None
        for layer, kv, window in zip(weights.layers, kv_layers, spec.windows, strict=True):
            on_layer()
            x = kernels.add_norm(residual, update, layer.attention_norm, spec.norm_eps)
            x = kernels.rotate_and_store(kernels.linear(x, layer.qkv), self._rotary, kv, batch)
            if kv_only and layer is weights.layers[-1]:
                return None
            update = kernels.linear(kernels.attention(x, kv, batch, scale, window), layer.output)
            x = kernels.add_norm(residual, update, layer.mlp_norm, spec.norm_eps)
            x = kernels.gated_activation(kernels.linear(x, layer.gate_up))
            update = kernels.linear(x, layer.down)

        x = kernels.add_norm(residual, update, weights.final_norm, spec.norm_eps)
        return kernels.linear(x if logit_rows is None else x[logit_rows], weights.head)
