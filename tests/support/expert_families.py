"""A tiny checkpoint of each family with experts or latent attention, its odd features on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import EVEN, IDS, MHA, MULTIPLIERS, ONE_WINDOW, TRAINED, Case, rope
from tests.support.grok import GrokCase
from tests.support.layouts import LLAMA_SIZES, Config, Tensors, older_rope, pick, renamed
from tests.support.tiny_models import fresh_transformers_model

THREE_LAYERS = {"num_hidden_layers": 3}
QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 38}
LATENT = {"shape": EVEN, "kv_lora_rank": 22, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 12, "q_lora_rank": 26, "rms_norm_eps": 0.01} | MHA
DEEPSEEK: Config = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
DEEPSEEK |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.7} | THREE_LAYERS | LATENT
# With fewer heads, tokens would often tie at a score of zero.
INDEXER = {"index_n_heads": 20, "index_head_dim": 12, "index_topk": 11}
GROUPS = {"n_group": 4, "topk_group": 2}
YARN = rope("yarn", factor=8.0, original_max_position_embeddings=48, mscale=0.9, mscale_all_dim=1.3)
YARN |= {"max_position_embeddings": 384}
LONGROPE: Config = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 5.0, 8.0]}
DBRX = {"vocab_size": 500, "d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 4096}
DBRX_EXPERTS = {"ffn_hidden_size": 42, "moe_num_experts": 5, "moe_top_k": 2}
# With its gate at zero, Qwen2-MoE's shared expert is DeepSeek-MoE's, halved.
SHARED_BY_QWEN = {"family": "qwen2_moe", "shape": EVEN, "qkv_bias": False} | QWEN | MHA
SHARED_BY_QWEN |= {"shared_expert_intermediate_size": 2 * QWEN["moe_intermediate_size"]}


@dataclass(frozen=True)
class FusedCase(Case):
    """Saved as transformers holds it: all of a layer's experts in two tensors."""

    def save(self, folder: Path, seed: int = 0) -> Path:
        model = fresh_transformers_model(super().save(folder, seed))
        model.save_pretrained(folder, save_original_format=False)
        assert any(
            name.endswith("gate_up_proj") for name in load_file(folder / "model.safetensors")
        )
        return folder


@dataclass(frozen=True)
class BiasedCase(Case):
    """The routers' biases are buffers, which start at zero."""

    def save(self, folder: Path, seed: int = 0) -> Path:
        served = super().save(folder, seed)
        for file in {folder / "transformers/model.safetensors", served / "model.safetensors"}:
            tensors, generator = load_file(file), torch.Generator().manual_seed(seed)
            for name in sorted(name for name in tensors if name.endswith("correction_bias")):
                tensors[name].normal_(0, 0.3, generator=generator)
            save_file(tensors, file, {"format": "pt"})
        return served


def open_shared_gates(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if "shared_expert_gate" in name:
            parameter.data.zero_()
        elif "shared_expert.down_proj" in name:
            parameter.data *= 2


def without_shared_gates(tensors: Tensors) -> Tensors:
    kept = {name: each for name, each in tensors.items() if "shared_expert_gate" not in name}
    return renamed(kept, ("shared_expert", "shared_experts"))


def deepseek_moe(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = pick(config, *LLAMA_SIZES, "moe_intermediate_size", "num_experts_per_tok") | {
        "architectures": ["DeepseekForCausalLM"],
        "n_routed_experts": config["num_experts"],
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 2,
        "norm_topk_prob": True,
        "scoring_func": "softmax",
        "aux_loss_alpha": 0.001,
        "seq_aux": True,
    }
    return own, without_shared_gates(tensors)


def xverse_moe(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = pick(config, *LLAMA_SIZES, "num_experts") | {
        "architectures": ["XverseMoeForCausalLM"],
        "intermediate_size": config["moe_intermediate_size"],
        "moe_top_k": config["num_experts_per_tok"],
        "num_shared_experts": 2,
    }
    return own, renamed(without_shared_gates(tensors), (r"mlp\.gate\.", "mlp.router."))


def published_dbrx(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    config["attn_config"]["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["ffn_config"] = DBRX_EXPERTS | {"uniform_expert_assignment": False}
    return config, tensors


def published_v3(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """The older spelling, and a layer for multi-token prediction after the last."""
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    config |= {"num_nextn_predict_layers": 1, "ep_size": 1}
    for name in ("rope_interleave", "head_dim", "qk_head_dim", "num_mtp_layers"):
        config.pop(name, None)
    further = ("eh_proj", "enorm", "embed_tokens", "shared_head.head", "mlp.experts.0.up_proj")
    return config, tensors | {f"model.layers.3.{name}.weight": torch.ones(2) for name in further}


def published_minimax(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    config = older_rope(config, {"rope_theta": config["rope_parameters"]["rope_theta"]})
    config.pop("partial_rotary_factor", None)
    return config | {
        "auto_map": {"AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM"},
        "attn_type_list": [1, 1],
        "rotary_dim": 8,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "num_mtp_modules": 3,
        **dict.fromkeys(("use_qk_norm", "use_routing_bias", "use_mtp"), True),
    }, tensors


def published_gpt_oss(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    del config["swiglu_alpha"]
    return config | {"experts_per_token": 4, "initial_context_length": 4096}, tensors


def published_llama4(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """The older spelling, with the layers' kinds left to their defaults."""
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    del config["layer_types"], config["moe_layers"]
    return config | {"no_rope_layers": []}, tensors


def published_gemma4(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """The global layers' sizes as two fields, and keys' weights in a layer that shares its KV."""
    sizes, *_ = config.pop("per_layer_config").values()
    config |= {"global_head_dim": sizes["head_dim"], "use_bidirectional_attention": "vision"}
    config["num_global_key_value_heads"] = sizes.get("num_key_value_heads")
    if config["num_kv_shared_layers"]:
        tensors["model.layers.4.self_attn.k_norm.weight"] = torch.ones(2)
    return config, tensors


def dbrx(**ffn: Any) -> Config:
    attention = {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 500.0}
    parts = {"attn_config": attention, "ffn_config": DBRX_EXPERTS | ffn}
    return {"family": "dbrx", "shape": DBRX, **parts, **rope()}


MIXTRAL = {"family": "mixtral", "num_local_experts": 5, "intermediate_size": 51}
GRANITE = {"shape": EVEN, "num_local_experts": 5, "intermediate_size": 42, **MULTIPLIERS}
LLAMA4: Config = {"family": "llama4_text", "num_local_experts": 4, "intermediate_size": 38}
LLAMA4 |= {"intermediate_size_mlp": 60, "attention_chunk_size": 20, "no_rope_layer_interval": 2}
LLAMA4 |= {"floor_scale": 6, "attn_scale": 0.5}
SCOUT_ROPE = rope("llama3", 5e5, factor=16.0, low_freq_factor=1.0, high_freq_factor=1.0, **TRAINED)
GEMMA4: Config = {"family": "gemma4_text", "global_head_dim": 32, "final_logit_softcapping": 4.0}
GEMMA4 |= ONE_WINDOW | {"hidden_size_per_layer_input": 0}
K_EQ_V: Config = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, **MHA}
# Its scores are not divided by the root of the head's size, which small gains make up for.
GEMMA4_DRAWS = {"layer_scalar": (0.7, 0.1), "q_norm.weight": (0.4, 0.1)}
EXPERT_CASES: dict[str, Case | GrokCase] = {
    "mixtral, window": Case(MIXTRAL | {"sliding_window": 10}),
    "mixtral, fused": FusedCase(MIXTRAL),
    "qwen2-moe": Case(
        {"family": "qwen2_moe", "shared_expert_intermediate_size": 45, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 10, **QWEN, **THREE_LAYERS}
    ),
    "qwen3-moe": Case(
        {"family": "qwen3_moe", "norm_topk_prob": True, "decoder_sparse_step": 2, **QWEN}
    ),
    "olmoe": Case(
        {"family": "olmoe", "shape": EVEN, "clip_qkv": 1.5, "eos_token_id": 2}
        | {"num_experts": 6, "num_experts_per_tok": 3}
    ),
    "dbrx": Case(dbrx(), published_dbrx),
    "dbrx, unnormalized": Case(dbrx(moe_normalize_expert_weights=None)),
    "deepseek-moe": Case(
        SHARED_BY_QWEN | THREE_LAYERS | {"mlp_only_layers": [0, 1], "norm_topk_prob": True},
        deepseek_moe,
        adjust=open_shared_gates,
    ),
    "xverse-moe": Case(
        SHARED_BY_QWEN | {"norm_topk_prob": True}, xverse_moe, adjust=open_shared_gates
    ),
    "grok-1": GrokCase(),
    "grok-1, mixtral's names": GrokCase(has_mixtral_names=True, router_cap=2.0),
    "deepseek-v2": Case(
        {"family": "deepseek_v2", "topk_method": "group_limited_greedy", "attention_bias": True}
        | {**DEEPSEEK, **GROUPS, **YARN}
    ),
    "deepseek-v2-lite, fused": FusedCase(
        {"family": "deepseek_v2", **DEEPSEEK, "q_lora_rank": None}
    ),
    "deepseek-v3": BiasedCase(
        {"family": "deepseek_v3", **DEEPSEEK, **GROUPS, **YARN}, published_v3
    ),
    "deepseek-v3, halves, no q_lora": BiasedCase(
        {"family": "deepseek_v3", **DEEPSEEK, "n_group": 1, "topk_group": 1}
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
    ),
    "deepseek-v3.2": BiasedCase(
        {"family": "deepseek_v32", **DEEPSEEK, **GROUPS, **YARN, **INDEXER}
    ),
    "glm5, shared selections": BiasedCase(
        {
            "family": "glm_moe_dsa",
            **DEEPSEEK,
            **INDEXER,
            "indexer_types": ["full", "shared", "full"],
        }
    ),
    "glm4-moe": BiasedCase(
        {"family": "glm4_moe", "use_qk_norm": True, "attention_bias": True, **GROUPS}
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
        | {"routed_scaling_factor": 1.7}
    ),
    "glm4-moe-lite": BiasedCase(
        {"family": "glm4_moe_lite", **DEEPSEEK, "mlp_layer_types": ["sparse", "dense", "sparse"]}
    ),
    "minimax-m2": BiasedCase(
        {"family": "minimax_m2", "num_local_experts": 6, "num_experts_per_tok": 3, **IDS}
        | {"intermediate_size": 38}
        | rope(partial_rotary_factor=0.5),
        published_minimax,
    ),
    "granite-moe": Case({"family": "granitemoe", **GRANITE}),
    "granite4, experts, no rope": FusedCase(
        {"family": "granitemoehybrid", "layer_types": ["attention"] * 2, **GRANITE}
        | {"shared_intermediate_size": 30}
    ),
    "gpt-oss": Case(
        {
            "family": "gpt_oss",
            "num_local_experts": 6,
            "intermediate_size": 38,
            "sliding_window": 10,
        },
        published_gpt_oss,
        # So that sinks rival the scores, and gates and ups pass the limit.
        redrawn={"sinks": (3, 2), "gate_up_proj": (0, 0.6), "down_proj": (0, 0.02)},
    ),
    "llama4 scout": Case(LLAMA4 | SCOUT_ROPE, published_llama4),
    "llama4 maverick, two experts a token": Case(
        LLAMA4 | {"use_qk_norm": False, "interleave_moe_layer_step": 2, "num_experts_per_tok": 2}
    ),
    "gemma4": Case(GEMMA4 | K_EQ_V | {"attention_bias": True}, redrawn=GEMMA4_DRAWS),
    "gemma4, experts": Case(
        GEMMA4
        | K_EQ_V
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 3,
            "moe_intermediate_size": 38,
        },
        published_gemma4,
        redrawn=GEMMA4_DRAWS | {"router.scale": (6, 2), "per_expert_scale": (1, 0.4)},
    ),
    "gemma4, shared kv, per-layer inputs": Case(
        GEMMA4
        | {
            "layer_types": [
                f"{x}_attention" for x in ("sliding", "full", "sliding", "sliding", "full")
            ]
        }
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 500},
        published_gemma4,
        redrawn=GEMMA4_DRAWS,
    ),
    "minicpm3": Case(
        {"family": "minicpm3", "dim_model_base": 32, "max_position_embeddings": 128, **LATENT}
        | rope("longrope", original_max_position_embeddings=60, **LONGROPE),
        rope_threshold=60,
    ),
}
