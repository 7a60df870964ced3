"""The kinds of attention block and MLP block that a layer may have, as plain data.

`layers/blocks.py` maps each to the class that runs it. What is the same in every layer of a model,
such as the head counts and the biases, is in `DecoderSpec`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvrelay.config.recurrent_specs import RecurrentSpec
from kvrelay.config.weight_names import ExpertLayout
from kvrelay.errors import SetupError

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu", "relu2", "sigmoid"]
# gpt-oss's clamped SwiGLU is g * sigmoid(alpha * g) * (u + 1), with g and |u| at most the limit.
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


@dataclass(frozen=True)
class RotarySpec:
    theta: float
    scaling: str = "default"
    parameters: tuple[tuple[str, float], ...] = ()  # by their names in config.json
    fraction: float = 1.0  # the leading share of a head's dimensions that rotates
    divisors: tuple[tuple[float, ...], ...] = ()  # LongRoPE's for each pair: short, then long
    gain: float = 1.0  # of the cosines and sines
    # M-RoPE: how many pairs follow time, height and width.
    sections: tuple[int, ...] = ()
    interleaves_sections: bool = False  # pairs take the axes in turn, and time has the rest

    def __getitem__(self, parameter: str) -> float:
        return dict(self.parameters)[parameter]

    def width(self, dim: int) -> int:
        return int(dim * self.fraction)

    def long_threshold(self, context_length: int) -> int:
        """Sequences longer than this use a second set of angles at every position. 0: none do.

        `dynamic` has a second set only if --context-length exceeds the model's own.
        """
        if self.scaling == "longrope":
            return int(self["original_max_position_embeddings"])
        if self.scaling == "dynamic" and context_length > self["max_position_embeddings"]:
            return int(self["max_position_embeddings"])
        return 0


NO_ROTARY = RotarySpec(theta=0.0, fraction=0.0)  # NoPE


class QueryGrowth(NamedTuple):
    """Llama 4's attention temperature: queries grow by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int
    first_position: int = 0  # what the first token counts as


@dataclass(frozen=True)
class SelfAttentionSpec:
    """Multi-head, grouped-query or multi-query attention."""

    window: int | None = None  # in tokens, if it is a sliding window
    scale: float | None = None  # of this layer's scores, if not the decoder's
    rotary: RotarySpec | None = None  # if not the decoder's
    query_growth: QueryGrowth | None = None
    is_chunked: bool = False  # the window does not slide: it restarts at each of its multiples
    has_sinks: bool = False  # a learned score for each head, which takes a share of the softmax
    skips_qk_norm: bool = False
    gates_output: bool = False  # q_proj also gives each head a sigmoid gate
    kv_heads: int | None = None  # if not the decoder's
    head_dim: int | None = None  # likewise
    input_size: int | None = None  # if not the decoder's `hidden_size`
    values_from_keys: bool = False  # k_proj gives the values too
    norms_values: bool = False  # head by head, with no gains, along with the `qk_norm`
    kv_source: int | None = None  # it has only queries, and reads this earlier layer's KV
    sees_whole_images: bool = False  # within an image, attention goes both ways


class IndexerSpec(NamedTuple):
    """DeepSeek's sparse attention (DSA): a row attends only to its `top_k` best tokens."""

    heads: int
    dim: int
    top_k: int


@dataclass(frozen=True)
class LatentAttentionSpec:
    """DeepSeek's multi-head latent attention (MLA)."""

    rank: int  # `kv_lora_rank`
    query_rank: int | None  # `q_lora_rank`, if queries go through a latent of their own
    nope_dim: int  # the part of a head's query and key that is not rotated
    rope_dim: int  # the part that is, which comes second
    value_dim: int
    scale: float
    interleaved: bool  # neighbouring dimensions rotate as a pair
    indexer: IndexerSpec | None = None
    shares_selection: bool = False  # it attends to the tokens that the last indexer chose


@dataclass(frozen=True)
class CrossAttentionSpec:
    """Attends to a sequence's images, and not to its text."""


AttentionSpec = SelfAttentionSpec | LatentAttentionSpec | CrossAttentionSpec | RecurrentSpec


@dataclass(frozen=True)
class DenseMlpSpec:
    size: int | None = None  # if not the decoder's `mlp_size`
    module: str = "mlp"


@dataclass(frozen=True)
class Routing:
    """How a row's router logits become its experts and their shares."""

    top_k: int
    sigmoid: bool = False  # scores each expert on its own, instead of by a softmax
    normalize: bool = False  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1  # of consecutive experts
    top_groups: int = 1  # experts are chosen within this many
    group_leaders: int = 1  # a group ranks by the sum of its best one or two
    soft_cap: float | None = None  # on the logits


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts."""

    count: int
    size: int  # of one expert's inner layer
    routing: Routing
    choice_bias: Literal["router", "block"] | None = None  # the module that holds it
    shared: DenseMlpSpec | None = None  # an expert that every row goes through
    gates_shared: bool = False  # a learned gate scales its output
    layouts: tuple[ExpertLayout, ...] = (ExpertLayout(),)  # told apart by their routers' names
    has_bias: bool = False  # in the router and in each expert's matrices
    scales_inputs: bool = False  # a share multiplies its expert's input, and not its output
    has_gains: bool = False  # the router has a `per_expert_scale`, which multiplies the shares
    latent_size: int | None = None  # the routed experts work on a projection of this size
    has_own_norms: bool = False  # the router, the routed experts and the shared one each have some

    def __post_init__(self) -> None:
        routing = self.routing
        group_size, uneven = divmod(self.count, routing.groups)
        if uneven or routing.top_groups > routing.groups or routing.group_leaders > group_size:
            raise SetupError(
                f"In config.json, {self.count} experts do not fit n_group {routing.groups} and "
                f"topk_group {routing.top_groups}: restore the model's own file."
            )
        if routing.top_k > (eligible := routing.top_groups * group_size):
            raise SetupError(
                f"config.json asks for {routing.top_k} experts a token, out of {eligible}: "
                "restore the model's own file."
            )


MlpSpec = DenseMlpSpec | MoeSpec
