"""A tiny checkpoint of each hybrid family, its odd features on."""

from tests.support.expert_families import GRANITE, QWEN, FusedCase
from tests.support.families import EVEN, Case, rope
from tests.support.layouts import Config, Tensors, renamed
from tests.support.tiny_models import TINY_SHAPE

DELTA_NET: Config = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "num_hidden_layers": 3}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
CONVOLVING: Config = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
# States forget slowly, so that a wrong one still shows many tokens later.
LONG_MEMORY = {"A_log": (-3.0, 1.0)}
NO_MLP_SIZE = {name: size for name, size in TINY_SHAPE.items() if name != "intermediate_size"}
QWEN3_5: Config = DELTA_NET | rope(
    partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[1, 1, 0]
)
QWEN_EXPERTS: Config = {"shared_expert_intermediate_size": 45, **QWEN}
# These are added to 1, and gains of 2 would make the comparison needlessly sensitive.
OFFSET_GAINS = {"norm.weight": (0.0, 0.2), "linear_attn.norm.weight": (1.0, 0.2), **LONG_MEMORY}

NO_DEPTH = {name: size for name, size in TINY_SHAPE.items() if name != "num_hidden_layers"}
NEMOTRON: Config = {"family": "nemotron_h", "shape": NO_DEPTH, "n_groups": 2}
NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 20, "ssm_state_size": 12}
GRANITE_MAMBA: Config = {"mamba_n_heads": 4, "mamba_d_state": 12, "mamba_proj_bias": True}
GRANITE_MAMBA |= {"layer_types": ["mamba", "attention"], "time_step_limit": [0.5, 0.9]}
NEMOTRON_EXPERTS: Config = {"n_routed_experts": 6, "num_experts_per_tok": 3}
NEMOTRON_EXPERTS |= {"moe_intermediate_size": 38, "moe_shared_expert_intermediate_size": 45}
NEMOTRON_EXPERTS |= {"routed_scaling_factor": 2.5}
CHOICE_BIAS = {"correction_bias": (0.0, 0.3), "down_proj.weight": (0.0, 0.02), **LONG_MEMORY}


def published_qwen3_5(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    config |= {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []}
    config |= {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}
    return config, tensors | {"mtp.norm.weight": tensors["lm_head.weight"][0].clone()}


def published_nemotron(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """With its own code, a pattern of letters, and a rope that it never applies."""
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(letters[each] for each in config.pop("layers_block_type"))
    config |= {
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "attention_head_dim": config.pop("head_dim"),
        "mtp_hybrid_override_pattern": "*E",
        "num_nextn_predict_layers": 1,
        "norm_eps": 1e-5,
        "rope_theta": 10000,
        "partial_rotary_factor": 1.0,
    }
    tensors = renamed(tensors, (r"^model\.", "backbone."))
    return config, tensors | {"mtp.layers.0.enorm.weight": tensors["lm_head.weight"][0].clone()}


def published_lfm2(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    kinds = config.pop("layer_types")
    return config | {
        "full_attn_idxs": [at for at, kind in enumerate(kinds) if kind != "conv"],
        "block_ff_dim": config.pop("intermediate_size"),
        "rope_theta": config.pop("rope_parameters")["rope_theta"],
        "tie_embedding": config.pop("tie_word_embeddings"),
        **dict.fromkeys(("block_dim", "conv_dim"), config["hidden_size"]),
        **dict.fromkeys(("block_use_swiglu", "block_use_xavier_init", "use_pos_enc"), True),
    }, tensors


HYBRID_CASES: dict[str, Case] = {
    "qwen3.5": Case(
        {"family": "qwen3_5_text", "attention_bias": True, **QWEN3_5},
        published_qwen3_5,
        redrawn=OFFSET_GAINS,
    ),
    "qwen3.5-moe, fused": FusedCase(
        {"family": "qwen3_5_moe_text", "shape": NO_MLP_SIZE, **QWEN3_5, **QWEN_EXPERTS},
        redrawn=OFFSET_GAINS,
    ),
    "qwen3-next": Case(
        {"family": "qwen3_next", "mlp_only_layers": [0], **DELTA_NET, **QWEN_EXPERTS},
        redrawn=OFFSET_GAINS,
    ),
    "nemotron-h": Case(
        NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "M-*EM", "mlp_bias": True},
        published_nemotron,
        redrawn=CHOICE_BIAS,
    ),
    "nemotron3, latent experts": Case(
        NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 26},
        redrawn=CHOICE_BIAS,
    ),
    "granite4, mamba": FusedCase(
        {"family": "granitemoehybrid", **GRANITE, "shared_intermediate_size": 30, **GRANITE_MAMBA},
        redrawn=LONG_MEMORY,
    ),
    "lfm2": Case(
        {"family": "lfm2", "shape": EVEN, "block_multiple_of": 16, **CONVOLVING}, published_lfm2
    ),
    "lfm2-moe": Case(
        {"family": "lfm2_moe", "shape": EVEN, "num_dense_layers": 1, **CONVOLVING, **QWEN}
        | {"conv_bias": True, "routed_scaling_factor": 1.7},
        redrawn={"expert_bias": (0.0, 0.3)},
    ),
}
