"""LFM2 and LFM2-MoE: short convolutions, between layers of attention."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import (
    DenseMlpSpec,
    MoeSpec,
    Routing,
    SelfAttentionSpec,
)
from kvrelay.config.model_spec import DecoderSpec
from kvrelay.config.recurrent_specs import ShortConvSpec
from kvrelay.config.weight_names import ExpertLayout, Fusion, Naming
from kvrelay.models.common import base_spec, layer_types

_NAMING = Naming(
    final_norm="embedding_norm",
    renames=(
        ("input_layernorm", "operator_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("o_proj", "out_proj"),
        ("q_norm", "q_layernorm"),
        ("k_norm", "k_layernorm"),
        ("mlp.gate_proj", "mlp.w1"),
        ("mlp.up_proj", "mlp.w3"),
        ("mlp.down_proj", "mlp.w2"),
        ("mlp", "feed_forward"),
    ),
)
_LAYOUT = ExpertLayout(modules=("w1", "w3", "w2"), choice_bias="expert_bias")
# For training, or second names for other fields.
_UNUSED = (
    *("block_dim", "block_norm_eps", "block_mlp_init_scale", "block_out_init_scale"),
    *("block_use_xavier_init", "conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads"),
)


def lfm2(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(intermediate_size="block_ff_dim")
    config = config.with_defaults(block_ffn_dim_multiplier=1)
    spec = _base(config)
    factor = config.optional("block_ffn_dim_multiplier")
    multiple = config.size("block_multiple_of", 256)
    if not config.switch("block_auto_adjust_ff_dim", True):
        return spec
    size = 2 * spec.mlp_size // 3
    if factor:
        size = -(-int(factor * size) // multiple) * multiple
    return replace(spec, mlp_size=size)


def lfm2_moe(config: ConfigFields) -> DecoderSpec:
    spec = _base(config)
    routing = Routing(
        config.size("num_experts_per_tok", 4),
        sigmoid=True,
        normalize=config.switch("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
    )
    experts = MoeSpec(
        config.size("num_experts", 32),
        config.size("moe_intermediate_size", 1792),
        routing,
        choice_bias="block" if config.switch("use_expert_bias", True) else None,
        layouts=(_LAYOUT,),
    )
    dense = config.of_type("num_dense_layers", 2)
    mlps = (DenseMlpSpec() if layer < dense else experts for layer in range(spec.layers))
    return replace(spec, mlps=tuple(mlps))


def _base(config: ConfigFields) -> DecoderSpec:
    config.skip(*_UNUSED)
    config.require(block_use_swiglu=True, use_pos_enc=True, hidden_act="silu")
    config = config.with_defaults(
        num_key_value_heads=8, norm_eps=1e-5, rope_theta=1e6, tie_word_embeddings=True
    ).renamed(rms_norm_eps="norm_eps", tie_word_embeddings="tie_embedding")
    spec, names = base_spec(config, context_length=128000), ("conv", "full_attention")
    attending = config.of_type("full_attn_idxs", [*range(spec.layers)])
    kinds = layer_types(config, names, [names[at in attending] for at in range(spec.layers)])
    width = spec.hidden_size
    conv = ShortConvSpec(width, config.size("conv_L_cache", 3), config.switch("conv_bias"))
    fusion = Fusion("in_proj", tuple((f"in_proj_{name}", width) for name in "bcx"))
    naming = replace(_NAMING, fusions=(fusion,))
    attentions = (conv if x == "conv" else SelfAttentionSpec() for x in kinds)
    return replace(spec, attentions=tuple(attentions), qk_norm="shared", naming=naming)
