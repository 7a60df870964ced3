"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout, FusedExperts
from kvrelay.models.common import base_spec, sliding_windows

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_LAYOUT = ExpertLayout(
    router="router",
    fused=(
        FusedExperts("experts.gate_up_proj", 0, 2, is_interleaved=True),
        FusedExperts("experts.gate_up_proj", 1, 2, is_interleaved=True),
        FusedExperts("experts.down_proj"),
    ),
    is_transposed=True,
)


def gpt_oss(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=64, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=150000, sliding_window=128
    )
    if not (config.values.get("rope_scaling") or config.values.get("rope_parameters")):
        config = config.updated({"rope_parameters": _YARN})
    config.skip("experts_per_token", "initial_context_length")  # OpenAI's names for other fields
    for name, value in (("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT)):
        if config.number(name, value) != value:
            raise config.unsupported(name, f"only {value}")
    spec, bias = base_spec(config, context_length=131072), config.switch("attention_bias", True)
    windows = sliding_windows(config, spec, lambda layer: layer % 2 == 0)
    routing = Routing(config.size("num_experts_per_tok", 4), normalize=True)
    count = config.size("num_local_experts", 128)
    experts = MoeSpec(count, spec.mlp_size, routing, layouts=(_LAYOUT,), has_bias=True)
    return replace(
        spec,
        attentions=tuple(replace(each, has_sinks=True) for each in windows),
        mlps=(experts,) * spec.layers,
        activation="clamped_swiglu",  # whatever hidden_act says
        qkv_bias=bias,
        output_bias=bias,
    )
