"""Llama 4's language model: chunked attention with rope, between global layers without it."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import (
    NO_ROTARY,
    DenseMlpSpec,
    MlpSpec,
    MoeSpec,
    QueryGrowth,
    Routing,
    SelfAttentionSpec,
)
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout, Interleaving, Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec, layer_types


def llama4(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=500000,
        attention_chunk_size=8192,
        attn_temperature_tuning=True,
        attn_scale=0.1,
    )
    config.skip("router_jitter_noise", "for_llm_compressor")
    spec, bias = base_spec(config, context_length=131072), config.switch("attention_bias")
    has_norm = config.switch("use_qk_norm", True)
    # Llama 4 norms after it rotates, and the decoder before. A pure rotation commutes with that.
    if has_norm and spec.rotary.gain != 1:
        raise SetupError(f"Rope scaling {spec.rotary.scaling!r} is not supported with use_qk_norm.")
    pairs = Interleaving(("q_proj", "k_proj"), spec.head_dim, spec.head_dim)
    return replace(
        spec,
        attentions=_attentions(config, spec.layers),
        mlps=_mlps(config, spec),
        qk_norm="weightless" if has_norm else None,
        qkv_bias=bias,
        output_bias=bias,
        naming=Naming(renames=(("mlp", "feed_forward"),), interleavings=(pairs,)),
    )


def _attentions(config: ConfigFields, layers: int) -> tuple[SelfAttentionSpec, ...]:
    period = config.size("no_rope_layer_interval", 4)
    # Despite the field's name, a 1 is a layer that has rope.
    rotates = config.of_type("no_rope_layers", []) or [(at + 1) % period for at in range(layers)]
    if len(rotates) < layers:
        raise SetupError(f"no_rope_layers in config.json needs {layers} entries.")
    chunk = config.size("attention_chunk_size") if config.optional("attention_chunk_size") else None
    names = ("full_attention", "chunked_attention")
    kinds = layer_types(config, names, [names[bool(x)] for x in rotates[:layers]])

    config.skip("attn_temperature_tuning")  # a switch, which the first configs set to 4
    beta, floor = config.optional("attn_scale"), config.size("floor_scale", 8192)
    is_tuned = config.values["attn_temperature_tuning"]
    growth = QueryGrowth(beta, floor, first_position=1) if beta and is_tuned else None
    nope = SelfAttentionSpec(rotary=NO_ROTARY, query_growth=growth, skips_qk_norm=True)
    attentions = (SelfAttentionSpec() if each else nope for each in rotates[:layers])
    return tuple(
        replace(each, window=chunk, is_chunked=True) if chunk and kind == names[1] else each
        for each, kind in zip(attentions, kinds, strict=True)
    )


def _mlps(config: ConfigFields, spec: DecoderSpec) -> tuple[MlpSpec, ...]:
    experts = MoeSpec(
        config.size("num_local_experts", 16),
        spec.mlp_size,
        Routing(config.size("num_experts_per_tok", 1), sigmoid=True),
        shared=DenseMlpSpec(module="mlp.shared_expert"),
        layouts=(ExpertLayout(router="router", is_transposed=True),),
        scales_inputs=True,
    )
    dense = DenseMlpSpec(config.size("intermediate_size_mlp", 16384))
    step = config.size("interleave_moe_layer_step", 1)
    sparse = config.of_type("moe_layers", [*range(step - 1, spec.layers, step)])
    return tuple(experts if layer in sparse else dense for layer in range(spec.layers))
