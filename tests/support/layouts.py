"""Families that transformers lacks: an equivalent model's config and tensors, rewritten as the
family's own code saves them."""

import math
import re
from typing import Any

import torch

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

SIZES = ("vocab_size", "hidden_size", "num_attention_heads")
LLAMA_SIZES = (*SIZES, "intermediate_size", "num_hidden_layers", "rms_norm_eps")


def pick(config: Config, *names: str) -> Config:
    return {name: config[name] for name in names}


def renamed(tensors: Tensors, *patterns: tuple[str, str]) -> Tensors:
    for old, new in patterns:
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def fused(tensors: Tensors, name: str, groups: int = 1) -> Tensors:
    """Each layer's q, k and v as one module, a group of heads after another."""
    for query in [each for each in tensors if "q_proj" in each]:
        parts = [tensors.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        whole = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1)
        tensors[query.replace("q_proj", name)] = whole.flatten(0, 1)
    return tensors


def gpt_names(tensors: Tensors) -> Tensors:
    return renamed(
        tensors,
        ("model.embed_tokens", "transformer.wte"),
        ("model.layers", "transformer.h"),
        ("model.norm", "transformer.ln_f"),
        ("input_layernorm", "ln_1"),
        ("post_attention_layernorm", "ln_2"),
        ("down_proj", "c_proj"),
    )


def qwen(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = pick(config, *SIZES, "num_hidden_layers") | {
        "architectures": ["QWenLMHeadModel"],
        "intermediate_size": 2 * config["intermediate_size"],
        "kv_channels": config["head_dim"],
        "layer_norm_epsilon": config["rms_norm_eps"],
        "rotary_emb_base": config["rope_parameters"]["rope_theta"],
        "rotary_pct": 1.0,
        "max_position_embeddings": 32768,
        "seq_length": 8192,
        **dict.fromkeys(
            ["no_bias", "scale_attn_weights", "use_dynamic_ntk", "use_logn_attn"], True
        ),
    }
    names = ("self_attn", "attn"), ("o_proj", "c_proj"), ("gate_proj", "w2"), ("up_proj", "w1")
    return own, renamed(gpt_names(fused(tensors, "c_attn")), *names)


def ministral(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    return config | {"architectures": ["MistralForCausalLM"]}, tensors


def with_attn_factor(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """It multiplies YaRN's own gain, which transformers' `attention_factor` replaces."""
    rope = config["rope_parameters"]
    rope["attn_factor"] = rope.pop("attention_factor") / (1 + 0.1 * math.log(rope["factor"]))
    return config, tensors


def exaone(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    shared = "intermediate_size", "num_key_value_heads", "head_dim", "tie_word_embeddings"
    own = pick(config, *SIZES, *shared, "max_position_embeddings") | {
        "architectures": ["ExaoneForCausalLM"],
        "activation_function": "silu",
        "layer_norm_epsilon": config["rms_norm_eps"],
        "num_layers": config["num_hidden_layers"],
        "rope_theta": config["rope_parameters"].pop("rope_theta"),
        "rope_scaling": config["rope_parameters"],
    }
    attention = ("self_attn", "attn.attention"), ("o_proj", "out_proj")
    mlp = ("gate_proj", "c_fc_0"), ("up_proj", "c_fc_1")
    return own, renamed(gpt_names(tensors), *attention, *mlp)


def internlm2(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = pick(config, *LLAMA_SIZES, "num_key_value_heads", "max_position_embeddings") | {
        "architectures": ["InternLM2ForCausalLM"],
        "bias": config["attention_bias"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }
    return own, renamed(
        fused(tensors, "wqkv", groups=config["num_key_value_heads"]),
        ("embed_tokens", "tok_embeddings"),
        ("lm_head", "output"),
        ("post_attention_layernorm", "ffn_norm"),
        ("input_layernorm", "attention_norm"),
        ("self_attn", "attention"),
        ("o_proj", "wo"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.down_proj", "feed_forward.w2"),
        ("mlp.up_proj", "feed_forward.w3"),
    )


def xverse(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = {"architectures": ["XverseForCausalLM"], "max_tokenizer_truncation": 6144}
    for layer in range(config["num_hidden_layers"]):
        tensors[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = torch.ones(9)
    return pick(config, *LLAMA_SIZES, "max_position_embeddings") | own, tensors


def baichuan_7b(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = {"architectures": ["BaiChuanForCausalLM"], "max_position_embeddings": 4096}
    return pick(config, *LLAMA_SIZES) | own, fused(tensors, "W_pack")


def baichuan_13b(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    own = {"architectures": ["BaichuanForCausalLM"], "model_max_length": 4096}
    return pick(config, *LLAMA_SIZES) | own, fused(tensors, "W_pack")


def minicpm(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """From Granite, which has the same three scales."""
    own = pick(config, *LLAMA_SIZES, "num_key_value_heads", "max_position_embeddings") | {
        "architectures": ["MiniCPMForCausalLM"],
        "scale_emb": config["embedding_multiplier"],
        "scale_depth": config["residual_multiplier"] * config["num_hidden_layers"] ** 0.5,
        "dim_model_base": config["hidden_size"] / config["logits_scaling"],
    }
    return own, tensors


def chatglm(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """From GLM, transformers' port of GLM-4."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    rope = config["rope_parameters"]
    own = pick(config, "hidden_size", "num_attention_heads") | {
        "architectures": ["ChatGLMModel"],
        "padded_vocab_size": config["vocab_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_layers": config["num_hidden_layers"],
        "kv_channels": config["head_dim"],
        "layernorm_epsilon": config["rms_norm_eps"],
        "seq_length": config["max_position_embeddings"],
        "multi_query_attention": kv_heads < heads,
        "multi_query_group_num": kv_heads,
        "rope_ratio": rope.get("factor", rope["rope_theta"] / 10000),
        **dict.fromkeys(["add_qkv_bias", "apply_query_key_layer_scaling", "original_rope"], True),
        **dict.fromkeys(["post_layer_norm", "rmsnorm", "bias_dropout_fusion"], True),
        **dict.fromkeys(["add_bias_linear", "apply_residual_connection_post_layernorm"], False),
    }
    tensors["transformer.rotary_pos_emb.inv_freq"] = torch.ones(4)
    return own, renamed(
        fused(tensors, "query_key_value", groups=1 if kv_heads < heads else heads),
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.layers", "transformer.encoder.layers"),
        ("model.norm", "transformer.encoder.final_layernorm"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn", "self_attention"),
        ("o_proj", "dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    )


def older_rope(config: Config, parameters: Config) -> Config:
    """As transformers 4 wrote it."""
    scaling = {name: each for name, each in parameters.items() if name != "rope_theta"}
    kept = {name: each for name, each in config.items() if name != "rope_parameters"}
    return kept | {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling}


def published_gemma3(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    ropes = config["rope_parameters"]
    config = older_rope(config, ropes["full_attention"]) | {"sliding_window_pattern": 2}
    del config["layer_types"]
    return config | {"rope_local_base_freq": ropes["sliding_attention"]["rope_theta"]}, tensors


def published_olmo3(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    return older_rope(config, config["rope_parameters"]["full_attention"]), tensors


def published_phi4_mini(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    rope = config["rope_parameters"]
    own = {"type": "longrope"} | pick(rope, "rope_theta", "short_factor", "long_factor")
    return older_rope(config, own) | {
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
    }, tensors
