"""One rank's share of a checkpoint, fused and packed for a back end.

Tensors go from the file to the device one at a time, so the host never holds the whole model.
"""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from kvrelay.kernels.interface import Kernels, Weight
from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.dummy import DummyCheckpoint
from kvrelay.models.sharding import Shard
from kvrelay.models.spec import DecoderSpec

TensorSource = Checkpoint | DummyCheckpoint
Part = tuple[int, range]  # the length of an axis, and this rank's range of it

_EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True)
class LayerWeights(Generic[Weight]):
    attention_norm: Tensor
    qkv: Weight
    output: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class DecoderWeights(Generic[Weight]):
    embedding: Weight
    layers: list[LayerWeights[Weight]]
    final_norm: Tensor
    head: Weight
    size: int  # in bytes


def load_weights(
    source: TensorSource, spec: DecoderSpec, shard: Shard, kernels: Kernels[Weight]
) -> DecoderWeights[Weight]:
    loader = _Loader(source, spec, shard, kernels)
    vocab = spec.vocab_size
    embedding = loader.widening({_EMBEDDING: (vocab, range(vocab))})
    layers = [loader.layer(f"model.layers.{index}") for index in range(spec.layers)]
    head_name = _EMBEDDING if _head_is_tied(source, spec) else "lm_head"
    if head_name == _EMBEDDING and shard.ranks == 1:
        head = embedding
    else:
        head = loader.widening({head_name: (vocab, shard.vocabulary(vocab))})
    final_norm = loader.norm("model.norm")
    source.check_all_read(ignored=("rotary_emb.inv_freq",))
    return DecoderWeights(embedding, layers, final_norm, head, loader.size)


class _Loader(Generic[Weight]):
    def __init__(
        self, source: TensorSource, spec: DecoderSpec, shard: Shard, kernels: Kernels[Weight]
    ) -> None:
        self.size = 0
        self._source = source
        self._spec = spec
        self._shard = shard
        self._kernels = kernels

    def layer(self, prefix: str) -> LayerWeights[Weight]:
        spec, shard = self._spec, self._shard
        queries = self._columns_of(spec.heads, shard.part(spec.heads))
        keys = self._columns_of(spec.kv_heads, shard.kv_heads(spec.kv_heads))
        inner = (spec.mlp_size, shard.part(spec.mlp_size))
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys}
        qkv[f"{attention}.v_proj"] = keys
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return LayerWeights(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self.widening(qkv, spec.qkv_bias),
            output=self.narrowing(f"{attention}.o_proj", queries, spec.output_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self.widening(gate_up, spec.mlp_bias),
            down=self.narrowing(f"{mlp}.down_proj", inner, spec.mlp_bias),
        )

    def norm(self, name: str) -> Tensor:
        gain = self._source.read(f"{name}.weight", self._spec.hidden_size)
        return gain.to(self._kernels.device, torch.float32, copy=True)

    def widening(self, outputs: dict[str, Part], has_bias: bool = False) -> Weight:
        """Projections of the hidden state, stacked to run as one. A rank has some outputs."""

        def stacked(kind: str, *shape: int) -> Tensor:
            parts = [
                self._source.read(f"{name}.{kind}", total, *shape)[own.start : own.stop]
                for name, (total, own) in outputs.items()
            ]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        matrix = stacked("weight", self._spec.hidden_size)
        return self._pack(matrix, stacked("bias") if has_bias else None)

    def narrowing(self, name: str, inputs: Part, has_bias: bool) -> Weight:
        """A projection back to the hidden state. A rank has some inputs, and ranks are summed."""
        hidden, (total, own) = self._spec.hidden_size, inputs
        matrix = self._source.read(f"{name}.weight", hidden, total)[:, own.start : own.stop]
        bias = self._source.read(f"{name}.bias", hidden) if has_bias else None
        return self._pack(matrix, bias if self._shard.rank == 0 else None)

    def _columns_of(self, heads: int, own: range) -> Part:
        dim = self._spec.head_dim
        return heads * dim, range(own.start * dim, own.stop * dim)

    def _pack(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        self.size += matrix.numel() * self._kernels.weight_dtype.itemsize
        return self._kernels.pack(matrix, bias)


def _head_is_tied(source: TensorSource, spec: DecoderSpec) -> bool:
    """Some checkpoints store a tied head again. As in transformers, one that differs is used."""
    if not spec.tied_embeddings or "lm_head.weight" not in source:
        return spec.tied_embeddings
    shape = (spec.vocab_size, spec.hidden_size)
    head, embedding = (source.read(f"{name}.weight", *shape) for name in ("lm_head", _EMBEDDING))
    return torch.equal(head, embedding)
