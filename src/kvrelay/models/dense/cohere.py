"""Command-R."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import Interleaving, Naming
from kvrelay.models.common import base_spec


def cohere(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(rms_norm_eps="layer_norm_eps").with_defaults(
        rms_norm_eps=1e-5, rope_theta=500000.0, tie_word_embeddings=True
    )
    spec, bias = base_spec(config, context_length=8192), config.switch("attention_bias")
    rotated = Interleaving(("q_proj", "k_proj", "q_norm", "k_norm"), spec.head_dim, spec.head_dim)
    return replace(
        spec,
        longest_context=config.size(
            "model_max_length", spec.longest_context or spec.context_length
        ),
        norm=NormSpec(centered=True),
        qk_norm="per_head" if config.switch("use_qk_norm") else None,
        norm_placement="parallel",
        logit_scale=config.number("logit_scale", 0.0625),
        qkv_bias=bias,
        output_bias=bias,
        naming=Naming(interleavings=(rotated,)),
    )
