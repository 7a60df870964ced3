"""Qwen3-Next, and the language models of Qwen3.5 and 3.6: gated attention and gated delta nets."""

from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import AttentionSpec, DenseMlpSpec, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.weight_names import OUTPUT_GATE, Fusion, Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import base_spec, layer_types
from kvrelay.models.moe.qwen2_moe import qwen_mlps

_RECURRENT_FIELDS = (
    "linear_conv_kernel_dim",
    "linear_key_head_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "mamba_ssm_dtype",
    "output_gate_type",
)


def qwen3_5(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25)
    config.skip(*_RECURRENT_FIELDS, "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    config.require(attn_output_gate=True)
    spec = base_spec(config, context_length=32768, partial_rotary=True)
    names, period = (
        ("linear_attention", "full_attention"),
        config.size("full_attention_interval", 4),
    )
    kinds = layer_types(config, names, [names[(at + 1) % period == 0] for at in range(spec.layers)])
    attention = SelfAttentionSpec(gates_output=True)
    width, bias = spec.heads * spec.head_dim, config.switch("attention_bias")
    return replace(
        spec,
        attentions=tuple(attention if x == "full_attention" else _recurrent(config) for x in kinds),
        norm=NormSpec(gain_offset=1.0),
        qk_norm="shared",
        qkv_bias=bias,
        output_bias=bias,
        naming=Naming(
            # Each head's query, and then its gate.
            fusions=(Fusion("q_proj", (("q_proj", width), (OUTPUT_GATE, width)), spec.heads),),
            unused=(r"^mtp\.", r"^model\.visual\."),
            other_bodies=("model.language_model.",),
        ),
    )


def qwen3_5_moe(config: ConfigFields) -> DecoderSpec:
    """Every layer has experts, whose shares are always normalized."""
    config.forbid("mlp_only_layers")
    config.require(norm_topk_prob=True, decoder_sparse_step=1)
    return qwen3_next(config.with_defaults(num_experts=256, num_experts_per_tok=8))


def qwen3_next(config: ConfigFields) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=2,
        intermediate_size=5632,
        moe_intermediate_size=512,
        num_experts=512,
        num_experts_per_tok=10,
        norm_topk_prob=True,
    )
    spec = qwen3_5(config)
    shared = DenseMlpSpec(config.size("shared_expert_intermediate_size", 512), "mlp.shared_expert")
    return replace(spec, mlps=qwen_mlps(config, spec, shared))


def _recurrent(config: ConfigFields) -> AttentionSpec:
    raise SetupError("This model has gated delta net layers, and the pool serves only attention.")
