"""Phi-3 and Phi-4: a Mistral with fused matrices, partial rope and LongRoPE."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec, fused_gate_up, fused_qkv, sliding_windows


def phi3(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, sliding_window=None, original_max_position_embeddings=4096
    )
    config.require(full_attn_mod=1, interpolate_factor=1)
    if (scaling := config.of_type("rope_scaling", {})).get("type") == "yarn":  # an early name
        config = config.updated({"rope_scaling": scaling | {"type": "longrope"}})
    spec = base_spec(config, context_length=4096, partial_rotary=True)
    fusions = fused_qkv("qkv_proj", spec), fused_gate_up("gate_up_proj", spec.mlp_size)
    attentions = sliding_windows(config, spec, lambda layer: True)
    return replace(spec, attentions=attentions, naming=Naming(fusions=fusions))
