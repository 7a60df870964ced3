"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import (
    NO_ROTARY,
    AttentionSpec,
    DenseMlpSpec,
    MlpSpec,
    MoeSpec,
    Routing,
    SelfAttentionSpec,
)
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.recurrent_specs import Mamba2Spec
from kvrelay.config.weight_names import EMBEDDING, ExpertLayout, FusedExperts, Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec
from kvrelay.models.hybrid.mamba import fused_input, step_limits

# From hybrid_override_pattern's letters, and from both vocabularies of layers_block_type.
_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}
_NAMING = Naming(
    body="backbone.",
    final_norm="norm_f",
    renames=(
        (EMBEDDING, "embeddings"),
        ("input_layernorm", "norm"),
        ("self_attn", "mixer"),
        ("mamba", "mixer"),
        ("mlp", "mixer"),
    ),
    unused=(r"^mtp\.",),
    other_bodies=("model.",),
)
_UP = FusedExperts("experts.up_proj")
_LAYOUT = ExpertLayout(fused=(_UP, _UP, FusedExperts("experts.down_proj")))  # it has no gates

# Configs state these even where no layer has experts.
_EXPERT_FIELDS_BY_PREFIX = (
    *("moe_", "n_routed_experts", "n_shared_experts", "n_group", "topk_group"),
    *("norm_topk_prob", "num_experts_per_tok", "routed_scaling_factor"),
)
_UNUSED_BY_PREFIX = (
    *("mtp_", "num_nextn_predict_layers", "num_logits_to_keep", "norm_eps"),
    *("rescale_prenorm_residual", "residual_in_fp32"),
    *("chunk_size", "expand", "mamba_ssm_", "use_mamba_kernels"),
)


def nemotron_h(config: ConfigFields) -> DecoderSpec:
    prefixes = _EXPERT_FIELDS_BY_PREFIX + _UNUSED_BY_PREFIX
    config.skip(*(name for name in config.values if name.startswith(prefixes)))
    config.forbid("attention_bias", "sliding_window")
    kinds = _layer_kinds(config)
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=8, mlp_hidden_act="relu2", layer_norm_epsilon=1e-5
    ).renamed(
        head_dim="attention_head_dim",
        hidden_act="mlp_hidden_act",
        rms_norm_eps="layer_norm_epsilon",
    )
    spec = base_spec(config.updated({"num_hidden_layers": len(kinds)}), context_length=4096)
    mamba = _mamba(config)
    attentions: dict[str, AttentionSpec] = {"attention": SelfAttentionSpec(), "mamba": mamba}
    mlps: dict[str, MlpSpec] = {"mlp": DenseMlpSpec()}
    if "moe" in kinds:
        mlps["moe"] = _experts(config)
    return replace(
        spec,
        attentions=tuple(map(attentions.get, kinds)),
        mlps=tuple(map(mlps.get, kinds)),
        rotary=NO_ROTARY,  # whatever rope_theta says
        longest_context=None,
        gated=False,
        mlp_bias=config.switch("mlp_bias"),
        naming=replace(_NAMING, fusions=(fused_input(mamba),)),
    )


def _layer_kinds(config: ConfigFields) -> list[str]:
    listed = config.renamed(layers_block_type="layer_types").of_type("layers_block_type", [])
    pattern = config.of_type("hybrid_override_pattern", "")
    kinds = [_KINDS.get(str(each), "") for each in listed or pattern]
    if not all(kinds) or {"mamba", "attention"}.isdisjoint(kinds):
        raise SetupError(
            "layers_block_type or hybrid_override_pattern in config.json must list the layers, "
            f"from {', '.join(_KINDS)}, and not only MLPs and experts."
        )
    return kinds


def _mamba(config: ConfigFields) -> Mamba2Spec:
    config.require(mamba_hidden_act="silu")
    config.skip("mamba_proj_bias", "mamba_expand", "mamba_chunk_size")  # no model reads them
    config = config.renamed(
        n_groups="mamba_n_groups", conv_kernel="mamba_d_conv", use_conv_bias="mamba_conv_bias"
    )
    return Mamba2Spec(
        heads=config.size("mamba_num_heads", 128),
        head_dim=config.size("mamba_head_dim", 64),
        groups=config.size("n_groups", 8),
        state_size=config.size("ssm_state_size", 128),
        taps=config.size("conv_kernel", 4),
        conv_bias=config.switch("use_conv_bias", True),
        projection_bias=config.switch("use_bias"),
        step_limits=step_limits(config),
    )


def _experts(config: ConfigFields) -> MoeSpec:
    config.require(n_shared_experts=1)
    latent = config.size("moe_latent_size") if config.optional("moe_latent_size") else None
    if latent:
        config.forbid("mlp_bias")
    routing = Routing(
        config.size("num_experts_per_tok", 2),
        sigmoid=True,
        normalize=config.switch("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
        group_leaders=2,
    )
    shared = config.size("moe_shared_expert_intermediate_size", 7688)
    return MoeSpec(
        config.size("n_routed_experts", 8),
        config.size("moe_intermediate_size", 7688),
        routing,
        choice_bias="router",
        shared=DenseMlpSpec(shared, "mlp.shared_experts"),
        layouts=(_LAYOUT,),
        latent_size=latent,
    )
