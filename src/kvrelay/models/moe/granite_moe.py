"""Granite with experts, and those Granite 4 models whose layers all attend."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import NO_ROTARY, DenseMlpSpec, MlpSpec, MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.weight_names import ExpertLayout, FusedExperts, Naming
from kvrelay.errors import SetupError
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


def granite4(config: ConfigFields) -> DecoderSpec:
    kinds = config.renamed(layer_types="layers_block_type").of_type("layer_types", ["mamba"])
    if any(kind not in ("attention", "full_attention") for kind in kinds):
        raise SetupError("This Granite has Mamba layers, and the pool serves only attention.")
    config.skip(*(name for name in config.values if name.startswith(("mamba_", "time_step_"))))
    config.skip("init_method", "normalization_function")
    spec = granite_moe(config.with_defaults(shared_intermediate_size=1024))
    has_rope = config.choice("position_embedding_type", "nope", "rope") == "rope"
    return spec if has_rope else replace(spec, rotary=NO_ROTARY, longest_context=None)
