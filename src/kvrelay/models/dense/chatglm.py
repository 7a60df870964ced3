"""ChatGLM 2 and 3, and GLM-4 in their layout."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import RotarySpec
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import Interleaving, Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec, fused_gate_up, fused_qkv

_RENAMES = {
    "embed_tokens": "embedding.word_embeddings",
    "layers": "encoder.layers",
    "self_attn": "self_attention",
    "o_proj": "dense",
    "down_proj": "dense_4h_to_h",
    "norm": "encoder.final_layernorm",
}
_CHATGLM2_32K_RATIO = 16  # nothing else in its config tells it from ChatGLM3
_MIN_BASE_RATIO = 50  # ChatGLM3-32K's


def chatglm(config: ConfigFields) -> DecoderSpec:
    if "position_encoding_2d" in config.values:
        raise SetupError("The first ChatGLM attends both ways in a prompt: use ChatGLM 2 or later.")
    config = config.renamed(
        vocab_size="padded_vocab_size",
        intermediate_size="ffn_hidden_size",
        num_hidden_layers="num_layers",
        head_dim="kv_channels",
        max_position_embeddings="seq_length",
        rms_norm_eps="layernorm_epsilon",
    ).with_defaults(rms_norm_eps=1e-5)
    is_grouped = config.switch("multi_query_attention")
    groups = config.size("multi_query_group_num", 1)
    config = config.updated({"num_key_value_heads": groups if is_grouped else None})
    config.require(post_layer_norm=True, apply_residual_connection_post_layernorm=False)
    # These change only where its own code rounds.
    config.skip("apply_query_key_layer_scaling", "attention_softmax_in_fp32")
    config.skip("fp32_residual_connection", "original_rope")

    spec, bias = base_spec(config, context_length=2048), config.switch("add_bias_linear")
    is_centered = not config.switch("rmsnorm", True)
    gate_up = fused_gate_up("dense_h_to_4h", spec.mlp_size)
    naming = Naming(
        body="transformer.",
        head="transformer.output_layer",
        renames=tuple(_RENAMES.items()),
        fusions=(fused_qkv("query_key_value", spec, by_kv_head=not is_grouped), gate_up),
        interleavings=(Interleaving(("q_proj", "k_proj"), spec.head_dim, spec.head_dim // 2),),
        unused=(r"rotary_pos_emb\.inv_freq$",),
    )
    return replace(
        spec,
        rotary=_rotary(spec.rotary, config.number("rope_ratio", 1)),
        norm=NormSpec(centered=is_centered, has_bias=is_centered),
        qkv_bias=config.switch("add_qkv_bias") or bias,
        output_bias=bias,
        mlp_bias=bias,
        naming=naming,
    )


def _rotary(spec: RotarySpec, ratio: float) -> RotarySpec:
    """ChatGLM2-32K divides its positions by the ratio. Later models multiply their base by it."""
    if ratio == _CHATGLM2_32K_RATIO:
        return RotarySpec(spec.theta, "linear", (("factor", ratio),), fraction=0.5)
    if ratio != 1 and ratio < _MIN_BASE_RATIO:
        raise SetupError(
            f"A rope_ratio of {ratio:g} divides the positions in ChatGLM2, and multiplies the base "
            "in later models. With --json-model-override-args, set it to null, and give a linear "
            "rope_scaling or a rope_theta instead."
        )
    return replace(spec, theta=spec.theta * ratio, fraction=0.5)
