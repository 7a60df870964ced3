"""Grok-1, in both of its PyTorch layouts: the model's own, and the one with Mixtral's names."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import ExpertLayout, Naming
from kvrelay.models.common import base_spec
from kvrelay.models.moe.mixtral import MIXTRAL_LAYOUT

_OWN_LAYOUT = ExpertLayout("moe_block", modules=("linear", "linear_v", "linear_1"))
_NORMS = (
    ("input_layernorm", "pre_attn_norm"),
    ("post_attention_layernorm", "post_attn_norm"),
    ("pre_feedforward_layernorm", "pre_moe_norm"),
    ("post_feedforward_layernorm", "post_moe_norm"),
)


def grok1(config: ConfigFields) -> DecoderSpec:
    has_own_names = "num_local_experts" not in config.values
    config = config.renamed(num_experts="num_local_experts").with_defaults(
        hidden_act="gelu", rms_norm_eps=1e-5, tie_word_embeddings=True
    )
    spec = base_spec(config, context_length=8192)
    soft_cap = config.optional("router_logit_softcapping")
    routing = Routing(config.size("num_experts_per_tok", 2), soft_cap=soft_cap)
    count, layout = config.size("num_experts", 8), _OWN_LAYOUT if has_own_names else MIXTRAL_LAYOUT
    return replace(
        spec,
        norm_placement="both",
        attention_scale=config.number("attn_output_multiplier", spec.head_dim**-0.5),
        attention_soft_cap=config.number("max_attn_value", 30),
        embedding_scale=config.number("embedding_multiplier_scale", 1),
        logit_scale=config.number("output_multiplier_scale", 1),
        mlps=(MoeSpec(count, spec.mlp_size, routing, layouts=(layout,)),) * spec.layers,
        norm=NormSpec(gain_name="scale" if has_own_names else "weight"),
        naming=Naming(renames=(*_NORMS, ("self_attn", "attn")) if has_own_names else _NORMS),
    )
