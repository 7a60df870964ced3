"""A checkpoint's tensors, fused and packed for a back end."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from kvrelay.kernels.interface import Kernels, Weight
from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.spec import DecoderSpec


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
    checkpoint: Checkpoint, spec: DecoderSpec, kernels: Kernels[Weight]
) -> DecoderWeights[Weight]:
    hidden, mlp = spec.hidden_size, spec.mlp_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    size = 0

    def norm(name: str) -> Tensor:
        gain = checkpoint.read(f"{name}.weight", hidden)
        return gain.to(kernels.device, torch.float32, copy=True)

    def linear(prefix: str, inputs: int, has_bias: bool, **outputs: int) -> Weight:
        """The named projections of one input, stacked so that they run as one."""
        nonlocal size

        def stacked(kind: str, *shape: int) -> Tensor:
            parts = [
                checkpoint.read(f"{prefix}{name}.{kind}", rows, *shape)
                for name, rows in outputs.items()
            ]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        size += sum(outputs.values()) * inputs * kernels.weight_dtype.itemsize
        return kernels.pack(stacked("weight", inputs), stacked("bias") if has_bias else None)

    def layer(prefix: str) -> LayerWeights[Weight]:
        attention, feed = f"{prefix}.self_attn.", f"{prefix}.mlp."
        return LayerWeights(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=linear(attention, hidden, spec.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            output=linear(attention, queries, spec.output_bias, o_proj=hidden),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=linear(feed, hidden, spec.mlp_bias, gate_proj=mlp, up_proj=mlp),
            down=linear(feed, mlp, spec.mlp_bias, down_proj=hidden),
        )

    embedding = linear("model.", hidden, False, embed_tokens=spec.vocab_size)
    layers = [layer(f"model.layers.{index}") for index in range(spec.layers)]
    if spec.tied_embeddings and not _has_own_head(checkpoint, spec):
        head = embedding
    else:
        head = linear("", hidden, False, lm_head=spec.vocab_size)
    final_norm = norm("model.norm")
    checkpoint.check_all_read(ignored=("rotary_emb.inv_freq",))
    return DecoderWeights(embedding, layers, final_norm, head, size)


def _has_own_head(checkpoint: Checkpoint, spec: DecoderSpec) -> bool:
    """Some checkpoints store a tied head again. As in transformers, one that differs is used."""
    shape = (spec.vocab_size, spec.hidden_size)
    return "lm_head.weight" in checkpoint and not torch.equal(
        checkpoint.read("lm_head.weight", *shape),
        checkpoint.read("model.embed_tokens.weight", *shape),
    )
