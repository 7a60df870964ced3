"""What families share: the fields of a Llama config, and common variations on them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import (
    Activation,
    DenseMlpSpec,
    LatentAttentionSpec,
    RotarySpec,
    SelfAttentionSpec,
)
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.rope import longest_context, rotary_spec, yarn_gain
from kvrelay.config.weight_names import Fusion
from kvrelay.errors import SetupError

Family = Callable[[ConfigFields], DecoderSpec]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def base_spec(
    config: ConfigFields, context_length: int, partial_rotary: bool = False
) -> DecoderSpec:
    """A plain Llama of the config's sizes. `context_length` is the default, if it states none."""
    if (activation := config.of_type("hidden_act", "silu")) not in _ACTIVATIONS:
        raise SetupError(
            f"The activation {activation!r:.60} is not supported: use {', '.join(_ACTIVATIONS)}."
        )
    if not config.of_type("is_causal", True):
        raise SetupError("Bidirectional attention (is_causal in config.json) is not supported.")
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise SetupError(
            "In config.json, num_key_value_heads must divide num_attention_heads, and head_dim "
            "must be even: restore the model's own file."
        )
    context_length = config.size("max_position_embeddings", context_length)
    rotary = rotary_spec(config.updated({"max_position_embeddings": context_length}))
    if rotary.fraction != 1 and not partial_rotary:
        raise SetupError("This architecture has no partial_rotary_factor other than 1.")
    layers = config.size("num_hidden_layers")
    return DecoderSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rotary=rotary,
        context_length=context_length,
        longest_context=longest_context(rotary, context_length),
        activation=_ACTIVATIONS[activation],
        attentions=(SelfAttentionSpec(),) * layers,
        mlps=(DenseMlpSpec(),) * layers,
        tied_embeddings=config.switch("tie_word_embeddings"),
    )


def layer_types(config: ConfigFields, names: tuple[str, ...], default: list[str]) -> list[str]:
    """One of `names` for each layer. `default` has the right length."""
    kinds: list[str] = config.of_type("layer_types", []) or default
    if len(kinds) != len(default) or any(kind not in names for kind in kinds):
        raise SetupError(
            f"layer_types in config.json must be {len(default)} of {' and '.join(names)}."
        )
    return kinds


def sliding_windows(
    config: ConfigFields, spec: DecoderSpec, slides: Callable[[int], bool]
) -> tuple[SelfAttentionSpec, ...]:
    """Each layer's attention. If `layer_types` does not say which have a window, `slides` does."""
    window, names = config.window(), ("full_attention", "sliding_attention")
    kinds = layer_types(config, names, [names[slides(at)] for at in range(spec.layers)])
    return tuple(
        SelfAttentionSpec(window if kind == "sliding_attention" else None) for kind in kinds
    )


def with_local_rope(
    attentions: Iterable[SelfAttentionSpec], config: ConfigFields | None, theta: float
) -> tuple[SelfAttentionSpec, ...]:
    """Sliding layers take their angles from `config`, or else the unscaled ones of `theta`."""
    local = rotary_spec(config.updated({"rope_theta": theta})) if config else RotarySpec(theta)
    return tuple(replace(each, rotary=local) if each.window else each for each in attentions)


def skipping_mtp(spec: DecoderSpec, count: int) -> DecoderSpec:
    """The layers after the last are for multi-token prediction (MTP): only a head loads them."""
    unused = tuple(rf"\blayers\.{at}\." for at in range(spec.layers, spec.layers + count))
    return replace(spec, naming=replace(spec.naming, unused=unused))


def fused_gate_up(name: str, size: int) -> Fusion:
    return Fusion(name, (("gate_proj", size), ("up_proj", size)))


def fused_qkv(name: str, spec: DecoderSpec, by_kv_head: bool = False) -> Fusion:
    """All queries, then all keys, then all values; or that order within each KV head."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    parts = (("q_proj", queries), ("k_proj", keys), ("v_proj", keys))
    return Fusion(name, parts, spec.kv_heads if by_kv_head else 1)


def with_latent_attention(
    spec: DecoderSpec, config: ConfigFields, interleaved: bool
) -> DecoderSpec:
    config.skip("qk_head_dim")  # the sum of the next two
    nope, rope = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    if rope % 2:
        raise SetupError("qk_rope_head_dim in config.json must be even: restore the model's file.")
    attention = LatentAttentionSpec(
        rank=config.size("kv_lora_rank"),
        query_rank=config.size("q_lora_rank") if config.optional("q_lora_rank") else None,
        nope_dim=nope,
        rope_dim=rope,
        value_dim=config.size("v_head_dim", spec.hidden_size // spec.heads),
        scale=(nope + rope) ** -0.5 * _yarn_mscale(spec) ** 2,
        interleaved=interleaved,
    )
    attentions = (attention,) * spec.layers
    return replace(spec, kv_heads=1, head_dim=attention.rank + rope, attentions=attentions)


def _yarn_mscale(spec: DecoderSpec) -> float:
    """Scales all dimensions of queries and keys. The rotary table scales only the rotated ones."""
    parameters = dict(spec.rotary.parameters)
    return yarn_gain(parameters.get("factor", 1), parameters.get("mscale_all_dim", 0))
