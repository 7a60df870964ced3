"""A model's architecture as plain data: what a family makes of config.json.

Specs are frozen and compared by value, because a weight update must bring an equal one.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvrelay.config.layer_specs import (
    NO_ROTARY,
    Activation,
    AttentionSpec,
    CrossAttentionSpec,
    LatentAttentionSpec,
    MlpSpec,
    RotarySpec,
    SelfAttentionSpec,
)
from kvrelay.config.quantization import QuantizationSpec
from kvrelay.config.recurrent_specs import RecurrentSpec, StateShape
from kvrelay.config.weight_names import EncoderNames, Naming


@dataclass(frozen=True)
class NormSpec:
    centered: bool = False  # LayerNorm, and not RMSNorm
    has_bias: bool = False
    gain_offset: float = 0.0  # added to the norm's stored weights, which are its gains
    gain_name: str = "weight"


@dataclass(frozen=True)
class ScoreSpec:
    """A head that turns one hidden state into a logit for each label."""

    labels: int
    pad_token: int | None  # the head reads the last token that is not this one
    has_inner_layer: bool = False  # two layers with biases, and a ReLU between
    module: str = "score"


@dataclass(frozen=True)
class VisionSpec:
    """A vision encoder. Each family in `models/vision/` adds its own fields in a subclass."""

    config: str  # transformers' config of the backbone, as sorted JSON
    names: EncoderNames = field(repr=False)


class KvShape(NamedTuple):
    """What a layer caches for each token: `planes` vectors for each head, such as key and value."""

    heads: int
    planes: int
    dim: int
    window: int = 0  # a row sees only so many tokens; 0 is all
    is_chunked: bool = False  # and only those since the last multiple of `window`
    source: int | None = None  # it stores nothing, and reads this earlier layer's KV


NO_KV = KvShape(0, 0, 0)  # of a layer that has no attention


@dataclass(frozen=True)
class DecoderSpec:
    # Sizes
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rotary: RotarySpec
    context_length: int
    tied_embeddings: bool

    # The two blocks of each layer, of which it may lack one
    attentions: tuple[AttentionSpec | None, ...]
    mlps: tuple[MlpSpec | None, ...]

    # Embeddings and positions
    input_vocab_size: int = 0  # if not `vocab_size`, which is the head's
    embedding_scale: float = 1.0
    scales_input_embeds: bool = False  # too, and not only the rows of its own table
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    position_rows: int = 0  # in a table of learned positions
    longest_context: int | None = None  # if --context-length may exceed `context_length`
    per_layer_input_size: int = 0  # of the embedding that each layer gets of its own

    # Attention
    qkv_bias: bool = False
    output_bias: bool = False
    # Queries and keys are normed head by head, with gains that are `shared` by the heads, stored as
    # one `per_head` matrix, or `listed` as a module for each head; or over the `whole` projection.
    # A `weightless` norm goes head by head, and has no gains.
    qk_norm: Literal["shared", "per_head", "listed", "whole", "weightless"] | None = None
    qkv_limit: float | None = None  # queries, keys and values are clamped to it, after `qk_norm`
    attention_scale: float | None = None  # if not 1 / sqrt(head_dim)
    attention_soft_cap: float | None = None

    # MLP
    activation: Activation = "silu"
    gated: bool = True
    mlp_bias: bool = False

    # Norms and the residual
    norm: NormSpec = NormSpec()
    # A norm comes `before` each block, `after` it, or on `both` sides. Or the two blocks read one
    # norm in `parallel`, and their outputs are summed.
    norm_placement: Literal["before", "after", "both", "parallel"] = "before"
    residual_scale: float = 1.0  # of each block's output, before it is added to the residual
    has_layer_scalars: bool = False  # after each layer, a learned number multiplies the residual

    # Heads
    generates: bool = True  # it has a language-model head
    normalizes_head: bool = False  # each of its rows to length 1
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    score: ScoreSpec | None = None
    # How the family stores a layer for multi-token prediction. A checkpoint may have none.
    mtp_layout: Literal["deepseek", "qwen"] | None = None
    pooling: str = "lasttoken"  # as sentence-transformers names it

    # Images and video
    vision: VisionSpec | None = None
    deepstack_layers: int = (
        0  # the encoder has more features, to add after each of the first layers
    )
    max_bidirectional_rows: int = 0  # of one image or frame, if any layer `sees_whole_images`
    per_layer_media_token: int = 0  # whose per-layer embeddings the encoder's rows take

    naming: Naming = field(default_factory=Naming)
    quantization: QuantizationSpec | None = None
    transformers_class: str = ""  # the class that runs it, if it is of no native family
    config: str = field(default="", repr=False, compare=False)  # what it came from, as sorted JSON

    @property
    def layers(self) -> int:
        return len(self.attentions)

    @property
    def cross_layers(self) -> tuple[int, ...]:
        blocks = enumerate(self.attentions)
        return tuple(layer for layer, block in blocks if isinstance(block, CrossAttentionSpec))

    @property
    def state_shapes(self) -> dict[int, StateShape]:
        """Of its recurrent layers, by layer."""
        blocks = enumerate(self.attentions)
        return {layer: block.state for layer, block in blocks if isinstance(block, RecurrentSpec)}

    @property
    def embedding_rows(self) -> int:
        return self.input_vocab_size or self.vocab_size

    @property
    def long_rope_threshold(self) -> int:
        return self.rotary.long_threshold(self.context_length) if self.positions == "rotary" else 0

    def rotation(self, layer: int) -> tuple[RotarySpec, int]:
        """A layer's angles, and how many of a head's dimensions they rotate."""
        match self.attentions[layer]:
            case LatentAttentionSpec(rope_dim=rope_dim):
                return self.rotary, rope_dim
            case SelfAttentionSpec(rotary=own, head_dim=dim) if self.positions == "rotary":
                rotary = own or self.rotary
                return rotary, rotary.width(dim or self.head_dim)
            case _:
                return NO_ROTARY, 0

    def kv_shape(self, layer: int) -> KvShape:
        match self.attentions[layer]:
            case LatentAttentionSpec(rank=rank, rope_dim=rope_dim, indexer=indexer):
                return KvShape(1, 1, rank + rope_dim + (indexer.dim if indexer else 0))
            case SelfAttentionSpec() as block:
                heads, dim = block.kv_heads or self.kv_heads, block.head_dim or self.head_dim
                return KvShape(heads, 2, dim, block.window or 0, block.is_chunked, block.kv_source)
            case CrossAttentionSpec():
                return KvShape(self.kv_heads, 2, self.head_dim)
            case _:
                return NO_KV
