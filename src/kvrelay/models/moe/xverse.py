"""XVERSE, dense or with experts. Some MoE checkpoints name the dense class."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec, MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout
from kvrelay.models.common import base_spec


def xverse(config: ConfigFields) -> DecoderSpec:
    config.skip("max_tokenizer_truncation")
    spec = base_spec(config, context_length=8192)
    if not config.optional("num_experts"):
        return spec
    shared = None
    if config.optional("num_shared_experts"):
        size = spec.mlp_size * config.size("num_shared_experts")
        shared = DenseMlpSpec(size, "mlp.shared_experts")
    routing = Routing(config.size("moe_top_k"), normalize=config.switch("norm_topk_prob", True))
    count, layouts = config.size("num_experts"), (ExpertLayout(router="router"),)
    experts = MoeSpec(count, spec.mlp_size, routing, shared=shared, layouts=layouts)
    return replace(spec, mlps=(experts,) * spec.layers)
