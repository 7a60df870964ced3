"""Gemma 4's language model: dense or with experts, and in the small sizes with per-layer inputs."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec, MlpSpec, MoeSpec, Routing, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.rope import split_by_layer_type
from kvrelay.config.weight_names import VALUES_FROM_KEYS, ExpertLayout, Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec, sliding_windows, with_local_rope

_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


def gemma4(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(hidden_act="hidden_activation").with_defaults(
        head_dim=256,
        num_key_value_heads=4,
        hidden_act="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        sliding_window=512,
        hidden_size_per_layer_input=256,
    )
    if not config.values.get("rope_parameters"):
        config = config.updated({"rope_parameters": {"full_attention": _GLOBAL_ROPE}})
    config.choice("use_bidirectional_attention", "vision")  # so text is causal
    config, local = split_by_layer_type(config)
    spec, bias = base_spec(config, context_length=131072), config.switch("attention_bias")
    windows = sliding_windows(config, spec, lambda layer: (layer + 1) % 6 > 0)
    windows = (*windows[:-1], SelfAttentionSpec())  # as in transformers, the last is always global
    attentions = _with_heads(config, spec, with_local_rope(windows, local, 1e4))
    attentions = _with_shared_kv(attentions, config.of_type("num_kv_shared_layers", 0))
    # Checkpoints keep the key and value weights of layers that have no use for them.
    shared = [layer for layer, each in enumerate(attentions) if each.kv_source is not None]
    unused = tuple(rf"\blayers\.{layer}\.self_attn\.[kv]_(proj|norm)\." for layer in shared)
    return replace(
        spec,
        attentions=attentions,
        mlps=tuple(_mlp(config, spec, layer in shared) for layer in range(spec.layers)),
        embedding_scale=spec.hidden_size**0.5,
        per_layer_input_size=_per_layer_input_size(config, spec),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm="shared",
        attention_scale=1.0,
        norm_placement="both",
        has_layer_scalars=True,
        logit_soft_cap=config.optional("final_logit_softcapping"),
        naming=Naming(renames=((VALUES_FROM_KEYS, "k_proj"),), unused=unused),
    )


def _with_heads(
    config: ConfigFields, spec: DecoderSpec, attentions: tuple[SelfAttentionSpec, ...]
) -> tuple[SelfAttentionSpec, ...]:
    """Published configs give the global layers' sizes. Transformers saves them layer by layer."""
    k_eq_v = config.switch("attention_k_eq_v")
    dim = config.size("global_head_dim", 512)
    heads = config.size("num_global_key_value_heads", spec.kv_heads)
    of_global = {"head_dim": dim, "num_key_value_heads": heads if k_eq_v else spec.kv_heads}
    config.skip("per_layer_config")
    stated = config.within("per_layer_config")
    by_layer = {name.lstrip("0") or "0": stated.within(name) for name in stated.values}
    result = []
    for layer, block in enumerate(attentions):
        own = ConfigFields({} if block.window or "per_layer_config" in config.values else of_global)
        own = by_layer.get(str(layer), own)
        heads = own.size("num_key_value_heads", spec.kv_heads)
        dim = own.size("head_dim", spec.head_dim)
        if own.unread() or spec.heads % heads:
            raise SetupError(
                f"In config.json, layer {layer} may have only a head_dim of its own, and a number "
                "of KV heads that divides num_attention_heads."
            )
        from_keys = k_eq_v and not block.window
        block = replace(block, values_from_keys=from_keys, norms_values=True)
        result.append(replace(block, kv_heads=heads, head_dim=dim))
    return tuple(result)


def _with_shared_kv(
    attentions: tuple[SelfAttentionSpec, ...], count: int
) -> tuple[SelfAttentionSpec, ...]:
    """Each of the last `count` layers reads the last layer of its kind before them."""
    first = len(attentions) - count
    sources = {block: layer for layer, block in enumerate(attentions) if layer < first}
    if count < 0 or any(block not in sources for block in attentions):
        raise SetupError(
            f"num_kv_shared_layers in config.json is {count}, which leaves a layer with no earlier "
            "one of its kind to read."
        )
    return (*attentions[:first], *(replace(x, kv_source=sources[x]) for x in attentions[first:]))


def _mlp(config: ConfigFields, spec: DecoderSpec, shares_kv: bool) -> MlpSpec:
    is_wide = config.switch("use_double_wide_mlp") and shares_kv
    dense = DenseMlpSpec(2 * spec.mlp_size if is_wide else None)
    config = config.renamed(moe_intermediate_size="expert_intermediate_size")
    config.skip("num_experts", "top_k_experts", "moe_intermediate_size")
    if not config.switch("enable_moe_block"):
        return dense
    return MoeSpec(
        config.size("num_experts"),
        config.size("moe_intermediate_size"),
        Routing(config.size("top_k_experts"), normalize=True),
        shared=dense,
        layouts=(ExpertLayout(block="", router="router.proj"),),
        has_gains=True,
        has_own_norms=True,
    )


def _per_layer_input_size(config: ConfigFields, spec: DecoderSpec) -> int:
    rows = config.of_type("vocab_size_per_layer_input", 262144)
    if not config.optional("hidden_size_per_layer_input"):
        return 0
    if rows != spec.vocab_size:
        raise config.unsupported("vocab_size_per_layer_input", "only one equal to vocab_size")
    return config.size("hidden_size_per_layer_input")
