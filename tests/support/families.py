"""A tiny checkpoint of each dense family with its odd features on, and transformers' logprobs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.sampling_params import SampledToken
from tests.support import layouts
from tests.support.layouts import Config, Tensors
from tests.support.tiny_models import TINY_SHAPE, fresh_transformers_model, save_tiny_model

MHA: Config = {"num_key_value_heads": 4}
# For classes whose heads divide the hidden size. GPT-2 has no other sizes at all.
EVEN = {name: size for name, size in TINY_SHAPE.items() if name != "head_dim"} | {"hidden_size": 64}
GPT = {"vocab_size": 500, "n_embd": 72, "n_layer": 2, "n_head": 4, "n_positions": 128}
GPT |= {"bos_token_id": 1, "eos_token_id": 2}
GLM: Config = {"family": "glm", "pad_token_id": 0, "eos_token_id": [2], "rms_norm_eps": 0.01}
SHORT: Config = {"max_position_embeddings": 32}
TRAINED = {"original_max_position_embeddings": 32}


def rope(kind: str = "default", theta: Any = 500.0, **parameters: Any) -> Config:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


LLAMA3_ROPE = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)
LONGROPE = {
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [1.0 + pair for pair in range(8)],
    "original_max_position_embeddings": 60,
}


IDS: Config = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MULTIPLIERS: Config = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
MULTIPLIERS |= {"logits_scaling": 2.0, "attention_multiplier": 0.4}
ONE_WINDOW: Config = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
GROWING_QUERIES = rope(
    "yarn", factor=8.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5
)["rope_parameters"] | {"original_max_position_embeddings": 8}
MINISTRAL3: Config = {"max_position_embeddings": 128, "rope_parameters": GROWING_QUERIES, **IDS}


def by_layer_type(full: Config, sliding: Config) -> Config:
    ropes = {"full_attention": full, "sliding_attention": sliding}
    return {"rope_parameters": {name: each["rope_parameters"] for name, each in ropes.items()}}


def unit_head(model: Any) -> None:
    model.lm_head.weight.data /= model.lm_head.weight.data.norm(dim=1, keepdim=True)


@dataclass(frozen=True)
class Case:
    config: Config  # for `save_tiny_model`
    # With this, the transformers model is only an equivalent.
    layout: Callable[[Config, Tensors], tuple[Config, Tensors]] | None = None
    flags: Config = field(default_factory=dict)
    has_alibi: bool = False
    adjust: Callable[[Any], object] = lambda model: None
    rope_threshold: int = 0  # a token that follows no more than this many takes the short angles
    # By the ends of their names: tensors to draw again, each with a mean and a deviation.
    redrawn: dict[str, tuple[float, float]] = field(default_factory=dict)

    def save(self, folder: Path, seed: int = 0) -> Path:
        """Returns the folder to serve."""
        source = save_tiny_model(folder / "transformers", seed=seed, **self.config)
        if self.redrawn:
            tensors = load_file(source / "model.safetensors")
            for ending, (mean, deviation) in self.redrawn.items():
                names = sorted(name for name in tensors if name.endswith(ending))
                assert names, ending
                for name in names:
                    tensors[name].normal_(mean, deviation)
            save_file(tensors, source / "model.safetensors", {"format": "pt"})
        if not self.layout:
            return source
        config = json.loads((source / "config.json").read_text())
        config, tensors = self.layout(config, load_file(source / "model.safetensors"))
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return folder

    def errors(
        self,
        folder: Path,
        prompt: list[int],
        tokens: Sequence[SampledToken],
        adapter: Path | None = None,
    ) -> list[float]:
        """How far each sampled token's logprob is from transformers'."""
        model = fresh_transformers_model(folder / "transformers", adapter)
        self.adjust(model)
        ids = torch.tensor([prompt + [token.id for token in tokens]])
        inputs = _alibi_inputs(model, ids.shape[1]) if self.has_alibi else {}
        # First, since a `dynamic` model remembers the longest input that it has seen.
        short = model(ids[:, : self.rope_threshold]).logits if self.rope_threshold else None
        if length := self.flags.get("context_length"):
            # Transformers scales for the furthest position. The last token's logits are not used.
            inputs["position_ids"] = torch.tensor([[*range(ids.shape[1] - 1), length - 1]])
        logits = model(ids, **inputs).logits
        if short is not None:
            logits[:, : self.rope_threshold] = short
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
        return [abs(row[t.id].item() - t.logprob) for row, t in zip(expected, tokens, strict=True)]


def _alibi_inputs(model: Any, length: int) -> Tensors:
    """At position 0 nothing rotates, and the mask carries BLOOM's biases."""
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    biases = build_alibi_tensor(
        torch.ones(1, length), model.config.num_attention_heads, torch.float
    )
    causal = torch.full((length, length), -torch.inf).triu(1)
    return {
        "attention_mask": (biases + causal)[None],
        "position_ids": torch.zeros(1, length, dtype=torch.long),
    }


CASES = {
    "llama, biases, shards": Case(
        {"attention_bias": True, "mlp_bias": True, "shard_size": "100KB"}
    ),
    "llama, tied, llama3 rope": Case({"tie_word_embeddings": True, **LLAMA3_ROPE}),
    "llama, linear rope, no gqa": Case(MHA | rope("linear", factor=4.0)),
    "llama, dynamic rope": Case(
        {"max_position_embeddings": 60} | rope("dynamic", factor=4.0),
        flags={"context_length": 100},
        rope_threshold=60,
    ),
    "llama, longrope": Case(rope("longrope", **LONGROPE), rope_threshold=60),
    "llama, yarn, gelu": Case(
        rope("yarn", factor=128.0, beta_fast=4, beta_slow=0.5, truncate=False, **TRAINED)
        | {"hidden_act": "gelu"}
    ),
    "mistral, window": Case({"family": "mistral", "sliding_window": 10}),
    "mistral, no window": Case({"family": "mistral", "sliding_window": None}),
    "mistral, window in one layer": Case(
        {"family": "ministral", "sliding_window": 10}
        | {"layer_types": ["full_attention", "sliding_attention"]},
        layouts.ministral,
    ),
    "qwen": Case({"family": "qwen2", "rms_norm_eps": 0.01} | MHA | rope(), layouts.qwen),
    "qwen2, window off": Case({"family": "qwen2", "sliding_window": 10, "max_window_layers": 0}),
    "qwen2, window in one layer": Case(
        {
            "family": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 10,
            "max_window_layers": 1,
        }
    ),
    "qwen2, yarn past its length": Case(
        {"family": "qwen2"} | SHORT | rope("yarn", factor=4.0, **TRAINED),
        flags={"context_length": 128},
    ),
    "qwen2, yarn with attn_factor": Case(
        {"family": "qwen2"} | rope("yarn", factor=128.0, attention_factor=1.0, **TRAINED),
        layouts.with_attn_factor,
    ),
    "qwen3": Case({"family": "qwen3", "attention_bias": True}),
    "gemma": Case({"family": "gemma", "num_key_value_heads": 1}),
    "gemma2": Case(
        {"family": "gemma2", "sliding_window": 10, "query_pre_attn_scalar": 30}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
    ),
    "gemma3": Case(
        {"family": "gemma3_text", "query_pre_attn_scalar": 30, "final_logit_softcapping": 4.0}
        | ONE_WINDOW
        | by_layer_type(rope("linear", factor=8.0), rope(theta=50.0))
    ),
    "gemma3, as published": Case(
        {"family": "gemma3_text", "query_pre_attn_scalar": 30}
        | ONE_WINDOW
        | by_layer_type(rope("linear", factor=8.0), rope(theta=50.0)),
        layouts.published_gemma3,
    ),
    "phi3, window": Case({"family": "phi3", "shape": EVEN, "sliding_window": 10, **IDS}),
    "phi4-mini": Case(
        {"family": "phi3", "shape": EVEN, "tie_word_embeddings": True, **IDS}
        | {"original_max_position_embeddings": 60, "sliding_window": 8192}
        | rope(
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=[1 + pair / 8 for pair in range(6)],
            long_factor=[1.0 + pair for pair in range(6)],
        ),
        layouts.published_phi4_mini,
        rope_threshold=60,
    ),
    "olmo2": Case({"family": "olmo2", "attention_bias": True, **IDS}),
    "olmo3": Case(
        {"family": "olmo3", **ONE_WINDOW, **IDS}
        | by_layer_type(rope("yarn", factor=128.0, **TRAINED), rope()),
        layouts.published_olmo3,
    ),
    "smollm3": Case(
        {"family": "smollm3", "no_rope_layer_interval": 2, **IDS}
        | {"use_sliding_window": True, "sliding_window": 10}
    ),
    "ministral3": Case({"family": "ministral3", **MINISTRAL3}),
    "granite": Case({"family": "granite", "mlp_bias": True, **MULTIPLIERS}),
    "granite4": Case(
        {"family": "granitemoehybrid", "shape": EVEN, "shared_intermediate_size": 44, **MULTIPLIERS}
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True}
    ),
    "glm": Case(GLM),
    "glm4": Case(GLM | {"family": "glm4"}),
    "command-r": Case(
        {"family": "cohere", "shape": EVEN, "use_qk_norm": True, "attention_bias": True}
        | {"logit_scale": 0.5, "eos_token_id": 2}
    ),
    "stablelm": Case({"family": "stablelm", "shape": EVEN, "use_qkv_bias": True}),
    "stablelm, parallel": Case(
        {"family": "stablelm", "shape": EVEN, "qk_layernorm": True, "use_parallel_residual": True}
    ),
    "gpt2": Case({"family": "gpt2", "shape": GPT, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2, relu, unscaled": Case(
        {"family": "gpt2", "shape": GPT, "activation_function": "relu", "scale_attn_weights": False}
    ),
    "gpt-bigcode": Case({"family": "gpt_bigcode", "shape": GPT, "n_inner": 100}),
    "gpt-bigcode, no mqa": Case({"family": "gpt_bigcode", "shape": GPT, "multi_query": False}),
    "exaone": Case({"rms_norm_eps": 0.01} | LLAMA3_ROPE, layouts.exaone),
    "chatglm": Case(GLM | rope(theta=500000.0, partial_rotary_factor=0.5), layouts.chatglm),
    "chatglm2-32k, no gqa": Case(
        GLM | MHA | rope("linear", 10000.0, factor=16.0, partial_rotary_factor=0.5), layouts.chatglm
    ),
    "baichuan": Case({"shape": EVEN} | MHA, layouts.baichuan_7b),
    "baichuan2, alibi": Case(
        {"shape": EVEN, "vocab_size": 125696, "hidden_size": 48}
        | {"num_attention_heads": 6, "num_key_value_heads": 6},
        layouts.baichuan_13b,
        has_alibi=True,
        adjust=unit_head,
    ),
    "internlm2": Case({"shape": EVEN, "attention_bias": True} | rope(), layouts.internlm2),
    "minicpm": Case(
        {"family": "granite", "shape": EVEN, "tie_word_embeddings": True}
        | {"embedding_multiplier": 12, "residual_multiplier": 0.6, "logits_scaling": 2.0}
        | {"attention_multiplier": 0.25},
        layouts.minicpm,
    ),
    "xverse": Case({"shape": EVEN} | MHA, layouts.xverse),
}
