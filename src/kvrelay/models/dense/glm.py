"""GLM-4, as transformers lays it out."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Interleaving, Naming
from kvrelay.models.common import base_spec, fused_gate_up

GLM4_NORMS = (
    ("post_attention_layernorm", "post_self_attn_layernorm"),
    ("pre_feedforward_layernorm", "post_attention_layernorm"),
    ("post_feedforward_layernorm", "post_mlp_layernorm"),
)


def glm(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=2, head_dim=128, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
    )
    spec = base_spec(config, context_length=131072, partial_rotary=True)
    pairs = Interleaving(("q_proj", "k_proj"), spec.head_dim, spec.rotary.width(spec.head_dim))
    naming = Naming(fusions=(fused_gate_up("gate_up_proj", spec.mlp_size),), interleavings=(pairs,))
    return replace(spec, qkv_bias=config.switch("attention_bias", True), naming=naming)


def glm4(config: ConfigFields) -> DecoderSpec:
    """The models of April 2025, which also norm each block's output."""
    spec = glm(config)
    return replace(spec, norm_placement="both", naming=replace(spec.naming, renames=GLM4_NORMS))
