"""Mllama's attention to images, whose KV is in a sequence's cross-attention prefix."""

import torch.nn.functional as F
from torch import Tensor

from kvrelay.config.layer_specs import CrossAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.distributed.sharding import Shard
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.interface import AttentionShape
from kvrelay.layers.linear import Linear
from kvrelay.layers.norm import read_gain
from kvrelay.layers.rotary import shared_rotary_table
from kvrelay.loader.projection import Axis, Projection
from kvrelay.loader.weight_loader import WeightLoader


class CrossAttention:
    """It stores the KV of image rows, and attends to it from text rows."""

    def __init__(self, block: CrossAttentionSpec, loader: WeightLoader, layer: int) -> None:
        spec, shard = loader.spec, loader.shard
        self._spec, self._kernels = spec, loader.kernels
        projections = self.projections(block, spec, shard, layer)
        self._queries, self._keys_values, self._output = (Linear(loader, p) for p in projections)

        def gains(name: str, heads: range) -> Tensor:
            module, dim = f"layers.{layer}.cross_attn.{name}", spec.head_dim
            return loader.floats(lambda at: read_gain(at, spec, module, dim).expand(len(heads), -1))

        self._query_gains = gains("q_norm", shard.part(spec.heads))
        self._key_gains = gains("k_norm", shard.kv_heads(spec.kv_heads))
        self._no_rotation = shared_rotary_table(loader, *spec.rotation(layer))

    @staticmethod
    def projections(
        block: CrossAttentionSpec, spec: DecoderSpec, shard: Shard, layer: int
    ) -> list[Projection]:
        hidden, prefix = Axis.whole(spec.hidden_size), f"layers.{layer}.cross_attn"
        queries = Axis.of_heads(spec.heads, shard.part(spec.heads), spec.head_dim)
        keys = Axis.of_heads(spec.kv_heads, shard.kv_heads(spec.kv_heads), spec.head_dim)
        return [
            Projection(hidden, {f"{prefix}.q_proj": queries}),
            Projection(hidden, {f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys}),
            Projection(queries, {f"{prefix}.o_proj": hidden}),
        ]

    def shapes(self, page_size: int) -> list[AttentionShape]:
        return []  # its batches are not planned

    def store(self, x: Tensor, kv: Tensor, batch: ForwardBatch) -> None:
        keys_values = self._keys_values(x, batch)
        self._kernels.norm_spans(keys_values, 0, self._key_gains, self._spec.norm_eps, False)
        with_blank_queries = F.pad(keys_values, (keys_values.shape[1] // 2, 0))
        self._kernels.rotate_and_store(with_blank_queries, self._no_rotation, kv, batch)

    def attend(self, queries: Tensor, kv: Tensor, batch: ForwardBatch) -> Tensor:
        spec, heads = self._spec, self._queries(queries, batch)
        self._kernels.norm_spans(heads, 0, self._query_gains, spec.norm_eps, False)
        x = self._kernels.attention(heads, kv, batch, spec.head_dim**-0.5, None)
        return self._output(x, batch)
