"""Mixtral."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import MoeSpec, Routing, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout
from kvrelay.models.common import base_spec

MIXTRAL_LAYOUT = ExpertLayout("block_sparse_moe", modules=("w1", "w3", "w2"))


def mixtral(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, sliding_window=None)
    config.skip("router_jitter_noise")
    spec = base_spec(config, context_length=131072)
    routing = Routing(config.size("num_experts_per_tok", 2), normalize=True)
    count, layouts = config.size("num_local_experts", 8), (MIXTRAL_LAYOUT, ExpertLayout())
    experts = MoeSpec(count, spec.mlp_size, routing, layouts=layouts)
    attention = SelfAttentionSpec(config.window())
    return replace(spec, attentions=(attention,) * spec.layers, mlps=(experts,) * spec.layers)
