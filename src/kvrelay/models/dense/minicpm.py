"""MiniCPM: a Llama with scaled embeddings, residuals and logits. MiniCPM3 adds MLA."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import with_latent_attention
from kvrelay.models.dense.llama import llama


def minicpm(config: ConfigFields) -> DecoderSpec:
    return _with_scales(llama(config.with_defaults(tie_word_embeddings=True)), config)


def minicpm3(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        kv_lora_rank=256,
        q_lora_rank=768,
        qk_nope_head_dim=64,
        qk_rope_head_dim=32,
        scale_emb=12,
        scale_depth=1.4,
        dim_model_base=256,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
    )
    spec = llama(config)
    neutral = {"scale_depth": spec.layers**0.5, "dim_model_base": spec.hidden_size}
    config = config.updated({k: v for k, v in neutral.items() if config.values[k] is None})
    return with_latent_attention(_with_scales(spec, config), config, interleaved=False)


def _with_scales(spec: DecoderSpec, config: ConfigFields) -> DecoderSpec:
    if config.values.get("mup_denominator") == spec.layers:  # MiniCPM 4.1 repeats its depth
        config.skip("mup_denominator")
    return replace(
        spec,
        embedding_scale=config.number("scale_emb", 1),
        residual_scale=config.number("scale_depth", 1) / spec.layers**0.5,
        logit_scale=config.number("dim_model_base", 1) / spec.hidden_size,
    )
