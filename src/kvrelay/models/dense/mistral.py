"""Mistral, a Llama with sliding windows, and Ministral 3."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import QueryGrowth, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import base_spec, sliding_windows

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: ConfigFields) -> DecoderSpec:
    spec = base_spec(config, context_length=131072)
    return replace(spec, attentions=sliding_windows(config, spec, lambda layer: True))


def ministral3(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5, sliding_window=None)
    stated = config.of_type("rope_scaling", {}) or config.of_type("rope_parameters", {})
    if not stated:
        config = config.updated({"rope_parameters": (stated := _MINISTRAL3_ROPE)})
    rope = config.updated(stated)
    period = rope.size("original_max_position_embeddings")
    beta = rope.optional("llama_4_scaling_beta")
    growth = QueryGrowth(beta, period) if beta else None
    spec = base_spec(config, context_length=262144)
    attention = SelfAttentionSpec(config.window(), query_growth=growth)
    return replace(spec, attentions=(attention,) * spec.layers)
