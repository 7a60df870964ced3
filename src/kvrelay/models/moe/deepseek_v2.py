"""DeepSeek-V2: DeepSeekMoE with multi-head latent attention."""

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import with_latent_attention
from kvrelay.models.moe.deepseek import deepseek_moe

LATENT_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def deepseek_v2(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(**LATENT_DEFAULTS, n_routed_experts=64, n_shared_experts=2)
    return with_latent_attention(deepseek_moe(config), config, interleaved=True)
