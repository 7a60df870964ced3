"""Gemma 1 to 3."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.rope import split_by_layer_type
from kvrelay.models.common import base_spec, sliding_windows, with_local_rope


def gemma(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(hidden_act="hidden_activation").with_defaults(
        head_dim=256, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True
    )
    spec, bias = base_spec(config, context_length=8192), config.switch("attention_bias")
    # The first configs say "gelu", and mean the approximation.
    is_mislabelled = spec.activation == "gelu" and not config.values.get("hidden_activation")
    return replace(
        spec,
        activation="gelu_tanh" if is_mislabelled else spec.activation,
        norm=NormSpec(gain_offset=1.0),
        embedding_scale=spec.hidden_size**0.5,
        qkv_bias=bias,
        output_bias=bias,
    )


def gemma2(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    config.skip("sliding_window_size")  # a second name for the same
    spec = gemma(config)
    return replace(
        spec,
        attentions=sliding_windows(config, spec, lambda layer: layer % 2 == 0),
        norm_placement="both",
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_soft_cap=config.optional("attn_logit_softcapping"),
        logit_soft_cap=config.optional("final_logit_softcapping"),
    )


def gemma3(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=131072, rope_theta=1e6)
    config, local = split_by_layer_type(config)
    spec, period = gemma(config), config.size("sliding_window_pattern", 6)
    attentions = sliding_windows(config, spec, lambda layer: (layer + 1) % period > 0)
    return replace(
        spec,
        attentions=with_local_rope(attentions, local, config.number("rope_local_base_freq", 1e4)),
        norm_placement="both",
        qk_norm="shared",
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        logit_soft_cap=config.optional("final_logit_softcapping"),
    )
