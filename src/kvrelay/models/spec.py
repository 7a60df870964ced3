"""All that the native decoder needs to know about a model's arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RotarySpec:
    theta: float
    scaling: str = "default"
    parameters: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rotary: RotarySpec
    context_length: int
    windows: tuple[int | None, ...]  # for each layer, its sliding window if it has one
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)
