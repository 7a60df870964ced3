"""Qwen3-MoE, and the language model of Qwen3-VL-MoE."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import MoeSpec, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout
from kvrelay.models.common import base_spec
from kvrelay.models.moe.qwen2_moe import qwen_mlps


def qwen3_moe(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(num_experts="num_local_experts").with_defaults(
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
    )
    config.skip("sliding_window", "max_window_layers")
    config.skip("use_qk_norm")  # Qwen3-Coder states it; the norms are there in any case
    spec, bias = base_spec(config, context_length=32768), config.switch("attention_bias")
    window = config.window() if config.switch("use_sliding_window") else None
    return replace(
        spec,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm="shared",
        attentions=(SelfAttentionSpec(window),) * spec.layers,
        mlps=qwen_mlps(config, spec, shared=None),
    )


def qwen3_vl_moe(config: ConfigFields) -> DecoderSpec:
    """It always normalizes its routing weights, and is published with its experts transposed."""
    spec = qwen3_moe(config.updated({"norm_topk_prob": True}))
    layouts = (ExpertLayout(may_be_transposed=True),)
    mlps = (replace(x, layouts=layouts) if isinstance(x, MoeSpec) else x for x in spec.mlps)
    return replace(spec, mlps=tuple(mlps))
