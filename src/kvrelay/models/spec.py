"""All that the native decoder needs to know about a model's arithmetic."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from kvrelay.kernels.interface import Activation
from kvrelay.models.blocks import AttentionSpec, MlpSpec
from kvrelay.models.naming import Naming

if TYPE_CHECKING:
    from kvrelay.models.matrices import MatrixFormat
    from kvrelay.models.vision.tower import TowerSpec


@dataclass(frozen=True)
class RotarySpec:
    theta: float
    scaling: str = "default"
    parameters: tuple[tuple[str, float], ...] = ()  # by their names in config.json
    fraction: float = 1.0  # of a head's dimensions, from the first, that rotate
    divisors: tuple[tuple[float, ...], ...] = ()  # LongRoPE's for each pair: short, then long
    gain: float = 1.0  # of the cosines and sines
    # M-RoPE: how many pairs follow time, height and width.
    sections: tuple[int, ...] = ()

    def __getitem__(self, parameter: str) -> float:
        return dict(self.parameters)[parameter]

    def width(self, dim: int) -> int:
        return int(dim * self.fraction)


@dataclass(frozen=True)
class NormSpec:
    centered: bool = False  # LayerNorm, and not RMSNorm
    has_bias: bool = False
    gain_offset: float = 0.0  # added to the stored gains
    gain_name: str = "weight"


@dataclass(frozen=True)
class ScoreSpec:
    """A head that turns one hidden state into a logit for each label."""

    labels: int
    pad_token: int | None  # the state is that of the last other token
    has_inner_layer: bool = False  # two layers with biases, and a ReLU between
    module: str = "score"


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
    generates: bool = True  # it has a language-model head
    score: ScoreSpec | None = None
    pooling: str = "lasttoken"  # as sentence-transformers names it
    naming: Naming = field(default_factory=Naming)
    # For each layer. With none, all are the plain blocks that the fields above describe.
    attentions: tuple[AttentionSpec, ...] = ()
    mlps: tuple[MlpSpec, ...] = ()
    quantization: "MatrixFormat | None" = None
    normalizes_head: bool = False  # each of its rows to length 1
    longest_context: int | None = None  # if --context-length may exceed `context_length`
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    position_rows: int = 0  # in a table of learned positions
    norm: NormSpec = NormSpec()
    # Of queries and keys: each head's, with one gain, or with its own in a matrix or in a list of
    # modules; or of all the heads at once.
    qk_norm: Literal["shared", "per_head", "listed", "whole"] | None = None
    qkv_limit: float | None = None  # queries, keys and values are clamped to it, after `qk_norm`
    attention_scale: float | None = None  # if not that of `head_dim`
    attention_soft_cap: float | None = None
    activation: Activation = "silu"
    gated: bool = True
    is_parallel: bool = False  # both blocks read the same norm, and their results are summed
    norms_updates: bool = False  # each block's result has a norm of its own
    embedding_scale: float = 1.0
    update_scale: float = 1.0  # of each block's result
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    hosted: str = ""  # the transformers class that runs it, if it is of no native family
    config: str = field(default="", repr=False, compare=False)  # what it came from, as sorted JSON
    vision: "TowerSpec | None" = None
    input_vocab_size: int = 0  # if not `vocab_size`, which is the head's
    cross_layers: tuple[int, ...] = ()  # they attend to pictures

    @property
    def embedding_rows(self) -> int:
        return self.input_vocab_size or self.vocab_size

    @property
    def layers(self) -> int:
        return len(self.windows)
