"""Mllama's layers that attend to pictures, whose KV lies in a sequence's lead."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.kernels.interface import AttentionShape, Batch
from kvrelay.models.blocks import KvShape
from kvrelay.models.layout import Axis, Projection
from kvrelay.models.loader import Loader
from kvrelay.models.mlp import DenseMlpSpec
from kvrelay.models.norm import Norm, read_gain
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec


@dataclass(frozen=True)
class CrossAttentionSpec:
    def kv_shape(self, spec: DecoderSpec) -> KvShape:
        return KvShape(2, spec.head_dim)

    def projections(self, spec: DecoderSpec, shard: Shard, layer: int) -> list[Projection]:
        hidden, block = Axis.whole(spec.hidden_size), f"layers.{layer}.cross_attn"
        queries = Axis.of_heads(spec.heads, shard.part(spec.heads), spec.head_dim)
        keys = Axis.of_heads(spec.kv_heads, shard.kv_heads(spec.kv_heads), spec.head_dim)
        return [
            Projection(hidden, {f"{block}.q_proj": queries}),
            Projection(hidden, {f"{block}.k_proj": keys, f"{block}.v_proj": keys}),
            Projection(queries, {f"{block}.o_proj": hidden}),
        ]

    def build(self, loader: Loader, layer: int) -> "CrossAttention":
        return CrossAttention(self, loader, layer)


class CrossAttention:
    """It stores the rows of pictures, and attends from those of text."""

    def __init__(self, own: CrossAttentionSpec, loader: Loader, layer: int) -> None:
        spec, shard = loader.spec, loader.shard
        self._spec, self._kernels = spec, loader.kernels
        projections = own.projections(spec, shard, layer)
        self._queries, self._entries, self._output = map(loader.linear, projections)

        def gains(name: str, heads: range) -> Tensor:
            module, dim = f"layers.{layer}.cross_attn.{name}", spec.head_dim
            return loader.floats(lambda at: read_gain(at, spec, module, dim).expand(len(heads), -1))

        self._query_gains = gains("q_norm", shard.part(spec.heads))
        self._key_gains = gains("k_norm", shard.kv_heads(spec.kv_heads))
        self._no_rotation = loader.rotary(spec.rotary, 0)

    def shapes(self, page_size: int) -> list[AttentionShape]:
        return []  # its batches are not planned

    def store(self, x: Tensor, kv: Tensor, batch: Batch) -> None:
        entries = self._entries(x, batch)
        self._kernels.norm_spans(entries, 0, self._key_gains, self._spec.norm_eps, False)
        with_blank_queries = F.pad(entries, (entries.shape[1] // 2, 0))
        self._kernels.rotate_and_store(with_blank_queries, self._no_rotation, kv, batch)

    def attend(self, queries: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        spec, heads = self._spec, self._queries(queries, batch)
        self._kernels.norm_spans(heads, 0, self._query_gains, spec.norm_eps, False)
        x = self._kernels.attention(heads, kv, batch, spec.head_dim**-0.5, None)
        return self._output(x, batch)


class CrossLayer:
    """As `Layer`, for the rows of `Batch.crossing`. All others keep their bits.

    A step with such rows is never replayed, so this may use torch between kernel calls.
    """

    def __init__(self, loader: Loader, index: int) -> None:
        name = f"layers.{index}"
        self._collectives = loader.collectives
        self.attention = CrossAttentionSpec().build(loader, index)
        self.mlp = DenseMlpSpec().build(loader, index)
        self._before_attention = Norm(loader, f"{name}.input_layernorm")
        self._before_mlp = Norm(loader, f"{name}.post_attention_layernorm")

        def gate(kind: str) -> Tensor:
            return loader.floats(lambda reader: reader.vector(name, kind, 1).float().tanh())

        self._attention_gate = gate("cross_attn_attn_gate")
        self._mlp_gate = gate("cross_attn_mlp_gate")

    def store(
        self, residual: Tensor, update: Tensor | None, kv: Tensor, batch: Batch
    ) -> Tensor | None:
        """Text has no KV here."""
        return update

    def finish(
        self, residual: Tensor, update: Tensor | None, kv: Tensor, batch: Batch
    ) -> Tensor | None:
        if batch.crossing is None:
            return update
        rows, ahead, own = batch.crossing
        update = torch.zeros_like(residual) if update is None else update
        states = residual[rows]
        attended = self.attention.attend(self._before_attention(states, update[rows]), kv, own)
        x = self._before_mlp(states, self._gated(attended, self._attention_gate))
        residual[rows] = states
        update[rows] = self._gated(self.mlp(x, own), self._mlp_gate).masked_fill_(ahead[:, None], 0)
        return update

    def _gated(self, x: Tensor, gate: Tensor) -> Tensor:
        if self._collectives:
            self._collectives.sum_in_place(x)
        return x.mul_(gate)
