"""The one native decoder. It is written in kernel calls alone, so that a step can be replayed."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

from torch import Tensor

from kvrelay.kernels.interface import AttentionShape, Batch, Kernels, Weight
from kvrelay.models.adapter_bank import AdapterBank
from kvrelay.models.axes import AxisAngles
from kvrelay.models.collectives import Collectives
from kvrelay.models.layer import block_specs
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.tower import Tower
from kvrelay.models.weights import TensorSource, check_weights, load_weights, overwrite_weights


class Decoder(Generic[Weight]):
    """One rank's part of the model. `collectives` is None when that is all of it."""

    is_replayable = True
    axes: AxisAngles | None = None

    def __init__(
        self,
        spec: DecoderSpec,
        source: TensorSource,
        kernels: Kernels[Weight],
        shard: Shard,
        collectives: Collectives | None,
        adapters: AdapterBank | None = None,
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.shard = shard
        self.collectives = collectives
        self.adapters = adapters or AdapterBank(spec, shard, kernels, slots=0, most_rank=0)
        self.load(source)

    def load(self, source: TensorSource) -> None:
        spec, shard, bank = self.spec, self.shard, self.adapters
        self.kv_heads = shard.kv_heads(spec.kv_heads)
        self.kv_shape = block_specs(spec, 0)[0].kv_shape(spec)
        self.weights = load_weights(
            source, spec, shard, self.kernels, self.collectives, lambda name: bank.updates.get(name)
        )
        self.axes = self.weights.axes

    @property
    def tower(self) -> Tower | None:
        """Only rank 0 of a vision model has one."""
        return self.weights.tower if self.spec.vision else None

    def check(self, source: TensorSource) -> None:
        """Raises `SetupError` if `overwrite` would, on any rank. Steps may go on meanwhile."""
        check_weights(source, self.spec, self.weights, self.kernels)

    def overwrite(self, source: TensorSource) -> None:
        overwrite_weights(self.weights, source, self.spec)

    def attention_shapes(self, page_size: int) -> list[AttentionShape]:
        blocks = (layer.attention for layer in self.weights.layers)
        return list(dict.fromkeys(shape for each in blocks for shape in each.shapes(page_size)))

    def forward(
        self,
        batch: Batch,
        kv_layers: Sequence[Tensor],
        logit_rows: Tensor | None,
        on_layer: Callable[[], None],
    ) -> Tensor | None:
        """`hidden_states`, and then their `logits`."""
        states = self.hidden_states(batch, kv_layers, logit_rows, on_layer)
        return None if states is None else self.logits(states)

    def hidden_states(
        self,
        batch: Batch,
        kv_layers: Sequence[Tensor],
        rows: Tensor | None,
        on_layer: Callable[[], None],
    ) -> Tensor | None:
        """Store every row's KV, and return the final, normed states of `rows` (None: all rows).

        With no rows asked for, it stops at the last layer's KV and returns nothing.
        """
        weights = self.weights
        kv_only = rows is not None and len(rows) == 0
        residual, update = self._embedded(batch)
        for layer, kv in zip(weights.layers, kv_layers, strict=True):
            on_layer()
            stored: Any = layer.store(residual, update, kv, batch)
            if kv_only and layer is weights.layers[-1]:
                return None
            update = layer.finish(residual, stored, kv, batch)

        x = weights.final_norm(residual, update)
        return x if rows is None else x[rows]

    def store_lead(self, batch: Batch, kv_layers: Sequence[Tensor]) -> None:
        """The rows of `batch.embeds` become keys and values of cross-attention, and no more."""
        assert batch.embeds
        x = batch.embeds.values.to(self.kernels.activation_dtype)
        for index in self.spec.cross_layers:
            self.weights.layers[index].attention.store(x, kv_layers[index], batch)

    def logits(self, states: Tensor) -> Tensor:
        """This rank's part of the vocabulary."""
        spec, logits = self.spec, self.kernels.linear(states, self.weights.head)
        if spec.logit_scale != 1 or spec.logit_soft_cap:
            self.kernels.rescale(logits, spec.logit_scale, spec.logit_soft_cap)
        return logits

    def _embedded(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The tokens, and any learned positions. As in transformers, `embeds` are not scaled."""
        kernels, positions = self.kernels, self.weights.positions
        x = kernels.embed(self.weights.embedding, batch.tokens)
        if self.spec.embedding_scale != 1:
            kernels.rescale(x, self.spec.embedding_scale)
        if batch.embeds:
            x[batch.embeds.rows] = batch.embeds.values.to(x.dtype)
        return x, None if positions is None else kernels.embed(positions, batch.positions)
