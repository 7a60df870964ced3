"""Tiny models that can chat or see, and an adapter for any model, all with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL

_HIDDEN, _MLP, _LAYERS, _HEADS, _KV_HEADS = 64, 96, 2, 4, 2
_KV = _HIDDEN // _HEADS * _KV_HEADS
_RANK = 4
_TINY_DECODER = {
    "hidden_size": _HIDDEN,
    "intermediate_size": _MLP,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "tie_word_embeddings": False,
}
_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def save_tiny_chat_model(folder: Path, context_length: int = 8192) -> Path:
    """The default model's tokenizer and vocabulary, around two narrow layers."""
    real = model_folder(DEFAULT_MODEL, weights=False)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(real / name, folder)
    config = json.loads((real / "config.json").read_text()) | _TINY_DECODER
    config["max_position_embeddings"] = context_length
    (folder / "config.json").write_text(json.dumps(config))
    of_a_layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (_HIDDEN,),
        "post_attention_layernorm": (_HIDDEN,),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_HIDDEN, _HIDDEN)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (_KV, _HIDDEN)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_MLP, _HIDDEN)),
        "mlp.down_proj": (_HIDDEN, _MLP),
    }
    shapes: dict[str, tuple[int, ...]] = {
        "model.norm": (_HIDDEN,),
        **dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], _HIDDEN)),
        **{f"model.layers.{i}.{k}": v for i in range(_LAYERS) for k, v in of_a_layer.items()},
    }
    _save_random(folder / "model.safetensors", shapes, spread=0.2)
    return folder


def save_tiny_vision_config(folder: Path, context_length: int) -> Path:
    """SmolVLM's tokenizer and processor around narrow layers, for --load-format dummy."""
    real = model_folder(_VISION_MODEL, weights=False)
    folder.mkdir(parents=True, exist_ok=True)
    for file in real.glob("*.json"):
        shutil.copy(file, folder)
    config = json.loads((real / "config.json").read_text())
    config["text_config"] |= _TINY_DECODER | {
        "head_dim": _HIDDEN // _HEADS,
        "max_position_embeddings": context_length,
    }
    config["vision_config"] |= {
        "hidden_size": _HIDDEN,
        "intermediate_size": _MLP,
        "num_hidden_layers": 1,
        "num_attention_heads": _HEADS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_adapter(folder: Path, model: str | Path) -> Path:
    """A LoRA on every layer's values, so that it changes the KV pages as well as the answer."""
    config = json.loads((model_folder(str(model), weights=False) / "config.json").read_text())
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    values = (config.get("head_dim") or hidden // heads) * config.get("num_key_value_heads", heads)
    shapes: dict[str, tuple[int, ...]] = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}": shape
        for layer in range(config["num_hidden_layers"])
        for half, shape in (("A", (_RANK, hidden)), ("B", (values, _RANK)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    lora = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(lora))
    _save_random(folder / "adapter_model.safetensors", shapes, spread=hidden**-0.5)
    return folder


def _save_random(path: Path, shapes: dict[str, tuple[int, ...]], spread: float) -> None:
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(float("norm" in name), spread, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(tensors, path)
