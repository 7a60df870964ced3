"""Qwen3-Next, and the language models of Qwen3.5 and 3.6: gated attention and gated delta nets."""

from collections.abc import Callable
from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.layer_specs import DenseMlpSpec, SelfAttentionSpec
from kvrelay.config.model_spec import DecoderSpec, NormSpec
from kvrelay.config.recurrent_specs import GatedDeltaNetSpec
from kvrelay.config.weight_names import OUTPUT_GATE, Fusion, Naming
from kvrelay.models.common import base_spec, layer_types
from kvrelay.models.moe.qwen2_moe import qwen_mlps

_Fusions = Callable[[GatedDeltaNetSpec], tuple[Fusion, ...]]


def qwen3_5(config: ConfigFields) -> DecoderSpec:
    return _hybrid(config, _fused_qkv)


def _hybrid(config: ConfigFields, fusions: _Fusions) -> DecoderSpec:
    config = config.with_defaults(head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25)
    config.skip("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    config.require(attn_output_gate=True)
    spec = base_spec(config, context_length=32768, partial_rotary=True)
    names, period = (
        ("linear_attention", "full_attention"),
        config.size("full_attention_interval", 4),
    )
    kinds = layer_types(config, names, [names[(at + 1) % period == 0] for at in range(spec.layers)])
    attention, linear = SelfAttentionSpec(gates_output=True), _gated_delta_net(config)
    width, bias = spec.heads * spec.head_dim, config.switch("attention_bias")
    # Each head's query, and then its gate.
    gated_queries = Fusion("q_proj", (("q_proj", width), (OUTPUT_GATE, width)), spec.heads)
    return replace(
        spec,
        attentions=tuple(attention if x == "full_attention" else linear for x in kinds),
        norm=NormSpec(gain_offset=1.0),
        qk_norm="shared",
        qkv_bias=bias,
        output_bias=bias,
        mtp_layout="qwen",
        naming=Naming(
            fusions=(gated_queries, *fusions(linear)),
            unused=(r"^mtp\.", r"^model\.visual\."),
            other_bodies=("model.language_model.",),
        ),
    )


def qwen3_5_moe(config: ConfigFields) -> DecoderSpec:
    """Every layer has experts, whose shares are always normalized."""
    config.forbid("mlp_only_layers")
    config.require(norm_topk_prob=True, decoder_sparse_step=1)
    return _with_experts(config.with_defaults(num_experts=256, num_experts_per_tok=8), _fused_qkv)


def qwen3_next(config: ConfigFields) -> DecoderSpec:
    return _with_experts(config, _fused_by_key_head)


def _with_experts(config: ConfigFields, fusions: _Fusions) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=2,
        intermediate_size=5632,
        moe_intermediate_size=512,
        num_experts=512,
        num_experts_per_tok=10,
        norm_topk_prob=True,
    )
    spec = _hybrid(config, fusions)
    shared = DenseMlpSpec(config.size("shared_expert_intermediate_size", 512), "mlp.shared_expert")
    return replace(spec, mlps=qwen_mlps(config, spec, shared))


def _gated_delta_net(config: ConfigFields) -> GatedDeltaNetSpec:
    config.skip("mamba_ssm_dtype")  # states are always float32
    config.choice("output_gate_type", "swish", "silu")
    config.choice("hidden_act", "silu", "swish")  # the convolution's too
    return GatedDeltaNetSpec(
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4),
    )


def _fused_qkv(block: GatedDeltaNetSpec) -> tuple[Fusion, ...]:
    return (Fusion("in_proj_qkv", _parts(block, "qkv")),)


def _fused_by_key_head(block: GatedDeltaNetSpec) -> tuple[Fusion, ...]:
    fused = ("qkvz", "ba")
    return tuple(Fusion(f"in_proj_{x}", _parts(block, x), block.key_heads) for x in fused)


def _parts(block: GatedDeltaNetSpec, names: str) -> tuple[tuple[str, int], ...]:
    keys, heads = block.key_heads * block.key_dim, block.value_heads
    values = heads * block.value_dim
    sizes = {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads}
    return tuple((f"in_proj_{name}", sizes[name]) for name in names)
