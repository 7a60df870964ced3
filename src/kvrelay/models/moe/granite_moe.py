"""Granite with experts."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec, MlpSpec, MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout, FusedExperts, Naming
from kvrelay.models.common import fused_gate_up
from kvrelay.models.dense.granite import granite

# Its experts are always fused. Their own names keep the shared MLP's fusion off them.
_IN_MEMORY = ExpertLayout("block_sparse_moe", "router", modules=("gate", "up", "down"))
_PUBLISHED = replace(
    _IN_MEMORY,
    router="router.layer",
    fused=(
        FusedExperts("input_linear.weight", 0, 2),
        FusedExperts("input_linear.weight", 1, 2),
        FusedExperts("output_linear.weight"),
    ),
)


def granite_moe(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(num_local_experts=8)
    spec, shared, naming = granite(config), None, Naming()
    has_experts = config.optional("num_local_experts")
    if config.optional("shared_intermediate_size") or not has_experts:
        shared = DenseMlpSpec(size := config.size("shared_intermediate_size"), "shared_mlp")
        renames = (("shared_mlp.down_proj", "shared_mlp.output_linear"),)
        naming = Naming(renames=renames, fusions=(fused_gate_up("input_linear", size),))
    mlp: MlpSpec = shared or DenseMlpSpec()
    config.skip("num_experts_per_tok")
    if has_experts:
        count = config.size("num_local_experts")
        routing = Routing(config.size("num_experts_per_tok", 2), normalize=True)
        layouts = _PUBLISHED, _IN_MEMORY
        mlp = MoeSpec(count, spec.mlp_size, routing, shared=shared, layouts=layouts)
    return replace(spec, mlps=(mlp,) * spec.layers, naming=naming)
