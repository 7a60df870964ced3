"""GPT-2."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import Naming
from kvrelay.models.common import base_spec, fused_qkv

GPT2_RENAMES = {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "layers": "h",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "post_attention_layernorm": "ln_2",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
    "norm": "ln_f",
}
_MASKS = r"\.attn\.(masked_)?bias$"  # older checkpoints hold the causal mask


def gpt2(config: ConfigFields) -> DecoderSpec:
    config.skip("n_ctx", "reorder_and_upcast_attn")
    spec = gpt2_base(config.with_defaults(activation_function="gelu_new"))
    naming = replace(spec.naming, fusions=(fused_qkv("c_attn", spec),), transposes_layers=True)
    if config.switch("scale_attn_by_inverse_layer_idx"):
        scale = spec.attention_scale or spec.head_dim**-0.5
        layers = tuple(SelfAttentionSpec(scale=scale / (layer + 1)) for layer in range(spec.layers))
        spec = replace(spec, attentions=layers)
    return replace(spec, naming=naming)


def gpt2_base(config: ConfigFields) -> DecoderSpec:
    config = config.renamed(
        hidden_size="n_embd",
        intermediate_size="n_inner",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        max_position_embeddings="n_positions",
        hidden_act="activation_function",
        rms_norm_eps="layer_norm_epsilon",
    )
    config = config.with_defaults(
        intermediate_size=4 * config.size("hidden_size"),
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    spec = base_spec(config, context_length=1024)
    return replace(
        spec,
        positions="learned",
        position_rows=spec.context_length,
        longest_context=None,
        norm=NormSpec(centered=True, has_bias=True),
        attention_scale=None if config.switch("scale_attn_weights", True) else 1.0,
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        naming=Naming("transformer.", renames=tuple(GPT2_RENAMES.items()), unused=(_MASKS,)),
    )
