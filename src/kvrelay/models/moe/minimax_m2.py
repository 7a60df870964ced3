"""MiniMax-M2: Mixtral's layout, with sigmoid routing, partial rope and norms on whole queries."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout
from kvrelay.models.common import base_spec, skipping_mtp
from kvrelay.models.moe.mixtral import MIXTRAL_LAYOUT

# Left in its configs by MiniMax-M1.
_UNUSED = (
    "layernorm_full_attention_beta",
    "layernorm_linear_attention_beta",
    "layernorm_mlp_beta",
    "mlp_intermediate_size",
    "shared_moe_mode",
)


def minimax_m2(config: ConfigFields) -> DecoderSpec:
    config.skip(*_UNUSED, "router_jitter_noise", "use_mtp", "mtp_transformer_layers")
    config.require(
        use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", use_routing_bias=True
    )
    if any(kind != 1 for kind in config.of_type("attn_type_list", [])):
        raise config.unsupported("attn_type_list", "only full attention, which is 1")
    dim = config.size("head_dim", 128)
    fraction = config.size("rotary_dim", dim) / dim
    config = config.with_defaults(head_dim=dim, rope_theta=5e6, partial_rotary_factor=fraction)
    spec = base_spec(config, context_length=196608, partial_rotary=True)
    routing = Routing(config.size("num_experts_per_tok", 8), sigmoid=True, normalize=True)
    count, layouts = config.size("num_local_experts", 256), (MIXTRAL_LAYOUT, ExpertLayout())
    experts = MoeSpec(count, spec.mlp_size, routing, choice_bias="block", layouts=layouts)
    spec = replace(spec, qk_norm="whole", mlps=(experts,) * spec.layers)
    return skipping_mtp(spec, config.of_type("num_mtp_modules", 0))
