"""Random checkpoints that transformers builds, and transformers' logprobs as the oracle."""

import functools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kvrelay.sampling.params import SampledToken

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


def save_tiny_model(
    folder: Path, family: str = "llama", shard_size: str = "1GB", **config: Any
) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY_SHAPE | config))
    # Large enough that every weight matters: transformers starts biases at 0 and gains at 1.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def random_tokens(count: int, seed: int, vocab: int = TINY_VOCAB) -> list[int]:
    generator = random.Random(seed)
    return [generator.randrange(vocab) for _ in range(count)]


@functools.lru_cache(maxsize=2)
def _transformers_model(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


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
