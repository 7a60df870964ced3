"""From a config.json to a spec: one function for each family. Defaults are transformers'."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.models.rotary import rotary_spec
from kvrelay.models.spec import DecoderSpec

Config = dict[str, Any]


def _llama(config: Config) -> DecoderSpec:
    bias = config.get("attention_bias", False)
    return replace(
        _common(config, context_length=2048),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.get("mlp_bias", False),
    )


def _mistral(config: Config) -> DecoderSpec:
    spec = _common({"num_key_value_heads": 8, **config}, context_length=131072)
    return replace(spec, windows=(config.get("sliding_window", 4096),) * spec.layers)


def _qwen2(config: Config) -> DecoderSpec:
    spec = _common({"num_key_value_heads": 32, **config}, context_length=32768)
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    if config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    else:
        slides = [layer >= config.get("max_window_layers", 28) for layer in range(spec.layers)]
    return replace(spec, qkv_bias=True, windows=tuple(window if on else None for on in slides))


FAMILIES: dict[str, Callable[[Config], DecoderSpec]] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _mistral,
    "Qwen2ForCausalLM": _qwen2,
}


def decoder_spec(config: Config) -> DecoderSpec:
    architecture = (config.get("architectures") or ["(none in config.json)"])[0]
    if architecture not in FAMILIES:
        raise SetupError(
            f"The architecture {architecture} is not supported: use one of {', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[architecture](config)
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}: restore the model's own file.") from error


def _common(config: Config, context_length: int) -> DecoderSpec:
    if config.get("quantization_config"):
        raise SetupError("Quantized checkpoints are not supported: use the 16-bit model.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise SetupError(f"hidden_act {config['hidden_act']!r} is not supported, only 'silu'.")
    heads = _size(config, "num_attention_heads")
    return DecoderSpec(
        vocab_size=_size(config, "vocab_size"),
        hidden_size=_size(config, "hidden_size"),
        mlp_size=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rotary=rotary_spec(config),
        context_length=config.get("max_position_embeddings", context_length),
        windows=(None,) * _size(config, "num_hidden_layers"),
        tied_embeddings=config.get("tie_word_embeddings", False),
    )


def _size(config: Config, name: str) -> int:
    value = config[name]
    if not isinstance(value, int) or value < 1:
        raise SetupError(f"{name} in config.json is {value!r}: it must be a positive integer.")
    return value
