"""Grok-1, which transformers lacks: a tiny checkpoint, and its arithmetic written out."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from kvrelay.core.sampling_params import SampledToken
from tests.support.layouts import renamed

HIDDEN, INNER, HEADS, KV_HEADS, DIM, EXPERTS, LAYERS = 64, 40, 4, 2, 16, 4, 2
NORMS = ("pre_attn_norm", "post_attn_norm", "pre_moe_norm", "post_moe_norm")
CONFIG: dict[str, Any] = {
    "architectures": ["Grok1ModelForCausalLM"],
    "vocab_size": 500,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "attn_output_multiplier": 0.4,
    "max_attn_value": 3.0,
    "embedding_multiplier_scale": 7.0,
    "output_multiplier_scale": 0.6,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}
LAYER_SHAPES = {
    **{f"attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
    **{f"attn.{name}_proj": (KV_HEADS * DIM, HIDDEN) for name in "kv"},
    "moe_block.gate": (EXPERTS, HIDDEN),
    **{
        f"moe_block.experts.{expert}.{name}": (INNER, HIDDEN)[:: -1 if name == "linear_1" else 1]
        for expert in range(EXPERTS)
        for name in ("linear", "linear_v", "linear_1")
    },
}
TO_MIXTRAL_NAMES = (
    *((r"\.attn\.", ".self_attn."), ("moe_block", "block_sparse_moe"), ("scale$", "weight")),
    *(("linear_v", "w3"), ("linear_1", "w2"), ("linear", "w1")),
)
Linear = Callable[[Tensor, str], Tensor]


@dataclass(frozen=True)
class GrokCase:
    """As `families.Case`."""

    has_mixtral_names: bool = False
    router_cap: float | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    rope_threshold: int = 0

    def save(self, folder: Path, seed: int = 0) -> Path:
        torch.manual_seed(seed)
        tensors = {"model.embed_tokens.weight": 0.2 * torch.randn(500, HIDDEN)}
        tensors["model.norm.scale"] = torch.normal(1, 0.2, (HIDDEN,))
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            tensors |= {f"{layer}.{name}.scale": torch.normal(1, 0.2, (HIDDEN,)) for name in NORMS}
            for name, shape in LAYER_SHAPES.items():
                tensors[f"{layer}.{name}.weight"] = 0.2 * torch.randn(shape)
        (folder / "plain").mkdir(parents=True)
        save_file(tensors, folder / "plain/model.safetensors")

        count = "num_local_experts" if self.has_mixtral_names else "num_experts"
        config = CONFIG | {count: EXPERTS, "router_logit_softcapping": self.router_cap}
        (folder / "config.json").write_text(json.dumps(config))
        patterns = TO_MIXTRAL_NAMES if self.has_mixtral_names else ()
        save_file(renamed(tensors, *patterns), folder / "model.safetensors")
        return folder

    def errors(
        self, folder: Path, prompt: list[int], tokens: Sequence[SampledToken]
    ) -> list[float]:
        ids = torch.tensor(prompt + [token.id for token in tokens[:-1]])
        logits = self._logits(load_file(folder / "plain/model.safetensors"), ids)
        expected = logits[len(prompt) - 1 :].log_softmax(dim=-1)
        return [abs(row[t.id].item() - t.logprob) for row, t in zip(expected, tokens, strict=True)]

    def _logits(self, tensors: dict[str, Tensor], ids: Tensor) -> Tensor:
        def norm(x: Tensor, name: str) -> Tensor:
            return F.rms_norm(x, (HIDDEN,), tensors[f"{name}.scale"], CONFIG["rms_norm_eps"])

        def linear(x: Tensor, name: str) -> Tensor:
            return x @ tensors[f"{name}.weight"].T

        x = tensors["model.embed_tokens.weight"][ids] * CONFIG["embedding_multiplier_scale"]
        for layer in (f"model.layers.{index}" for index in range(LAYERS)):
            update = _attention(norm(x, f"{layer}.pre_attn_norm"), linear, f"{layer}.attn")
            x = x + norm(update, f"{layer}.post_attn_norm")
            update = self._experts(norm(x, f"{layer}.pre_moe_norm"), linear, f"{layer}.moe_block")
            x = x + norm(update, f"{layer}.post_moe_norm")
        logits = linear(norm(x, "model.norm"), "model.embed_tokens")
        return logits * float(CONFIG["output_multiplier_scale"])

    def _experts(self, x: Tensor, linear: Linear, block: str) -> Tensor:
        logits = linear(x, f"{block}.gate")
        if self.router_cap:
            logits = self.router_cap * (logits / self.router_cap).tanh()
        scores = logits.softmax(dim=-1)
        shares = scores * (scores >= scores.topk(2).values[:, -1:])
        total = torch.zeros_like(x)
        for index in range(EXPERTS):
            name = f"{block}.experts.{index}"
            inner = F.gelu(linear(x, f"{name}.linear")) * linear(x, f"{name}.linear_v")
            total += shares[:, index, None] * linear(inner, f"{name}.linear_1")
        return total


def _attention(x: Tensor, linear: Linear, block: str) -> Tensor:
    angles = torch.outer(torch.arange(len(x)), 10000 ** -(torch.arange(0, DIM, 2) / DIM))

    def heads(name: str) -> Tensor:
        own = linear(x, f"{block}.{name}_proj").unflatten(1, (-1, DIM)).transpose(0, 1)
        return torch.repeat_interleave(own, HEADS // len(own), dim=0)

    queries, keys = (torch.complex(*heads(n).chunk(2, dim=-1)) * (1j * angles).exp() for n in "qk")
    scores, cap = (
        (queries @ keys.mH).real * CONFIG["attn_output_multiplier"],
        CONFIG["max_attn_value"],
    )
    scores = cap * (scores / cap).tanh() + torch.full((len(x), len(x)), -torch.inf).triu(1)
    attended = scores.softmax(dim=-1) @ heads("v")
    return linear(attended.transpose(0, 1).flatten(1), f"{block}.o_proj")
