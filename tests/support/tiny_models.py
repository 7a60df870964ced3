"""Random checkpoints that transformers builds, and transformers' logprobs as the oracle."""

import functools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kvrelay.core.sampling_params import SampledToken

TINY_VOCAB = 500
TINY_SHAPE = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
ALL_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def save_tiny_model(
    folder: Path,
    family: str = "llama",
    shard_size: str = "1GB",
    seed: int = 0,
    auto_class: str = "AutoModelForCausalLM",
    shape: dict[str, Any] = TINY_SHAPE,
    **config: Any,
) -> Path:
    import transformers

    torch.manual_seed(seed)
    described = transformers.AutoConfig.for_model(family, **shape | config)
    model = getattr(transformers, auto_class).from_config(described)
    # Large enough that every weight matters: transformers starts biases at 0 and gains at 1.
    for name, parameter in model.named_parameters():
        name = name.replace("norm_attn_norm", "")  # DBRX keeps its attention in that
        is_gain = "norm" in name or (".ln_" in name and name.endswith("weight"))
        parameter.data.normal_(1.0 if is_gain else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_tiny_adapter(
    folder: Path, model: Path, seed: int = 0, save_tables: bool = False, **lora: Any
) -> Path:
    """A random adapter that peft builds. `lora` goes to its `LoraConfig`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": list(ALL_MODULES), **lora})
    adapted = get_peft_model(fresh_transformers_model(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
        elif "modules_to_save" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(str(folder), save_embedding_layers=save_tables)
    return folder


def fresh_transformers_model(
    folder: Path, adapter: Path | None = None, auto_class: str = "AutoModelForCausalLM"
) -> Any:
    import transformers

    model = getattr(transformers, auto_class).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(adapter))
    return model.requires_grad_(False)


def peft_errors(
    folder: Path, adapter: Path | None, prompt: list[int], tokens: Sequence[SampledToken]
) -> list[float]:
    """As `logprob_errors`, under an adapter, and from the files as they are now."""
    ids = torch.tensor([prompt + [token.id for token in tokens[:-1]]])
    logits = fresh_transformers_model(folder, adapter)(ids).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(dim=-1)
    return [abs(row[t.id].item() - t.logprob) for row, t in zip(expected, tokens, strict=True)]


def random_tokens(count: int, seed: int, vocab: int = TINY_VOCAB) -> list[int]:
    generator = random.Random(seed)
    return [generator.randrange(vocab) for _ in range(count)]


@functools.lru_cache(maxsize=2)
def _transformers_model(folder: Path) -> Any:
    return fresh_transformers_model(folder)


@torch.no_grad()
def transformers_logits(folder: Path, tokens: list[int]) -> Any:
    return _transformers_model(folder)(torch.tensor([tokens])).logits[0]


def transformers_distributions(folder: Path, prompt: list[int], output: list[int]) -> Any:
    """For each output token, the float32 logprobs of the whole vocabulary at its position."""
    with torch.inference_mode():
        tokens = torch.tensor([prompt + output[:-1]])
        logits = _transformers_model(folder)(tokens, logits_to_keep=len(output)).logits
    return logits[0].log_softmax(dim=-1)


def logprob_errors(folder: Path, prompt: list[int], tokens: Sequence[SampledToken]) -> list[float]:
    """How far each sampled token's logprob is from transformers'."""
    expected = transformers_distributions(folder, prompt, [token.id for token in tokens])
    return [abs(row[t.id].item() - t.logprob) for row, t in zip(expected, tokens, strict=True)]
