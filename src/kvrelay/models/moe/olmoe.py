"""OLMoE."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.dense.llama import llama


def olmoe(config: ConfigFields) -> DecoderSpec:
    spec = llama(config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096))
    normalize = config.switch("norm_topk_prob")
    routing = Routing(config.size("num_experts_per_tok", 8), normalize=normalize)
    mlps = (MoeSpec(config.size("num_experts", 64), spec.mlp_size, routing),) * spec.layers
    return replace(spec, qk_norm="whole", qkv_limit=config.optional("clip_qkv"), mlps=mlps)
