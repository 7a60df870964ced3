"""GLM-4.5 to 4.7, which route as DeepSeek-V3 does."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import base_spec, skipping_mtp
from kvrelay.models.moe.deepseek import mtp_layers, with_deepseek_experts
from kvrelay.models.moe.deepseek_v3 import with_listed_mlps

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}


def glm4_moe(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS, partial_rotary_factor=0.5)
    spec = replace(
        base_spec(config, context_length=131072, partial_rotary=True),
        qkv_bias=config.switch("attention_bias"),
        qk_norm="shared" if config.switch("use_qk_norm") else None,
    )
    spec = with_deepseek_experts(spec, config, scales_normalized=True)
    return skipping_mtp(replace(spec, mtp_layout="deepseek"), mtp_layers(config))


def glm4_moe_lite(config: ConfigFields) -> DecoderSpec:
    """GLM-4.7-Flash, which has latent attention too."""
    config = config.with_defaults(
        **_DEFAULTS,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
        max_position_embeddings=202752,
    )
    return with_listed_mlps(config)
