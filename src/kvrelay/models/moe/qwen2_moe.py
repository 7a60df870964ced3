"""Qwen1.5-MoE and Qwen2-MoE, which have a gated shared expert."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec, MlpSpec, MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.models.common import base_spec, sliding_windows


def qwen2_moe(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    spec, last = base_spec(config, context_length=32768), config.of_type("max_window_layers", 28)
    config.skip("sliding_window", "layer_types")
    if config.switch("use_sliding_window"):
        attentions = sliding_windows(config, spec, lambda layer: layer % 2 == 0 and layer < last)
        spec = replace(spec, attentions=attentions)
    size = config.size("shared_expert_intermediate_size", 5632)
    mlps = qwen_mlps(config, spec, shared=DenseMlpSpec(size, "mlp.shared_expert"))
    return replace(spec, qkv_bias=config.switch("qkv_bias", True), mlps=mlps)


def qwen_mlps(
    config: ConfigFields, spec: DecoderSpec, shared: DenseMlpSpec | None
) -> tuple[MlpSpec, ...]:
    routing = Routing(config.size("num_experts_per_tok"), normalize=config.switch("norm_topk_prob"))
    count, size = config.size("num_experts"), config.size("moe_intermediate_size")
    experts = MoeSpec(count, size, routing, shared=shared, gates_shared=shared is not None)
    step, dense = config.size("decoder_sparse_step", 1), config.of_type("mlp_only_layers", [])
    return tuple(
        DenseMlpSpec() if layer in dense or (layer + 1) % step else experts
        for layer in range(spec.layers)
    )
