"""DBRX: experts in three flat tensors, clipped attention, and a config in three parts."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import MoeSpec, Routing
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import ExpertLayout, FusedExperts, Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec, fused_qkv

_LAYOUT = ExpertLayout(
    "ffn",
    "router.layer",
    fused=(
        FusedExperts("experts.mlp.w1", is_flat=True),
        FusedExperts("experts.mlp.v1", is_flat=True),
        FusedExperts("experts.mlp.w2", is_flat=True, is_transposed=True),
    ),
)
_RENAMES = {
    "embed_tokens": "wte",
    "layers": "blocks",
    "input_layernorm": "norm_attn_norm.norm_1",
    "self_attn": "norm_attn_norm.attn",
    "o_proj": "out_proj",
    "post_attention_layernorm": "norm_attn_norm.norm_2",
    "norm": "norm_f",
}


def dbrx(config: ConfigFields) -> DecoderSpec:
    parts = config.of_type("attn_config", {}) | config.of_type("ffn_config", {})
    rope = config.of_type("rope_parameters", {})
    if "rope_theta" in parts and rope.get("rope_theta") == 10000:
        # transformers saves its own default beside the theta that the model was trained with.
        config = config.updated({"rope_parameters": rope | {"rope_theta": parts["rope_theta"]}})
    config = config.with_defaults(**parts).with_defaults(kv_n_heads=1, rms_norm_eps=1e-5)
    config = config.renamed(
        hidden_size="d_model",
        intermediate_size="ffn_hidden_size",
        num_hidden_layers="n_layers",
        num_attention_heads="n_heads",
        num_key_value_heads="kv_n_heads",
        max_position_embeddings="max_seq_len",
    )
    activation = config.of_type("ffn_act_fn", {}).get("name")
    spec = base_spec(config.updated({"hidden_act": activation}), context_length=2048)
    config.require(uniform_expert_assignment=False)
    norm = config.with_defaults(moe_normalize_expert_weights=1).optional(
        "moe_normalize_expert_weights"
    )
    if norm not in (None, 1):
        raise SetupError("moe_normalize_expert_weights in config.json must be 1 or null.")
    routing = Routing(config.size("moe_top_k", 1), normalize=norm is not None)
    count = config.size("moe_num_experts", 4)
    qkv = fused_qkv("Wqkv", spec)
    return replace(
        spec,
        norm=NormSpec(centered=True),
        qkv_limit=config.optional("clip_qkv"),
        mlps=(MoeSpec(count, spec.mlp_size, routing, layouts=(_LAYOUT,)),) * spec.layers,
        naming=Naming("transformer.", renames=tuple(_RENAMES.items()), fusions=(qkv,)),
    )
