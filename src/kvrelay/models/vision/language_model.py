"""The text half of a vision checkpoint: alone for --language-model-only, or behind its encoder."""

import re
from dataclasses import replace
from typing import Any

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.errors import SetupError
from kvrelay.models.common import Family
from kvrelay.models.config_checks import check_unread_fields
from kvrelay.models.dense.gemma import gemma3
from kvrelay.models.dense.granite import granite
from kvrelay.models.dense.qwen3 import qwen3
from kvrelay.models.hybrid.qwen3_5 import qwen3_5, qwen3_5_moe
from kvrelay.models.moe.deepseek_v3 import deepseek_v3
from kvrelay.models.moe.gemma4 import gemma4
from kvrelay.models.moe.llama4 import llama4
from kvrelay.models.moe.qwen3_moe import qwen3_vl_moe
from kvrelay.models.vision.common import LANGUAGE_MODEL, TEXT_FAMILIES, parse_config

# By the model_type of text_config. Gemma 1 and 2 are left out: PaliGemma, which holds them, attends
# both ways in a prompt.
_FAMILIES: dict[str, Family] = TEXT_FAMILIES | {
    "deepseek_v3": deepseek_v3,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "granite": granite,
    "llama4_text": llama4,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_vl_moe_text": qwen3_vl_moe,
    "qwen3_vl_text": qwen3,
}
_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
_OTHER_HALF = r"^(?!(model\.)?(language_model|text_model|lm_head)\.)"
# Models that are read without transformers, which takes seconds to import. By their model_type:
# the defaults of text_config, where they are not those of its family.
_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": {  # published configs leave most of these out
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    },
    "gemma4": {"tie_word_embeddings": True},
    "kimi_k25": {},
    "llama4": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_vl": _QWEN3_VL | {"num_key_value_heads": 32},
    "qwen3_vl_moe": _QWEN3_VL
    | {
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    },
}


def has_native_language_model(config: ConfigFields, architecture: str) -> bool:
    """Only in a generating model that transformers knows: other code could change the text half."""
    if not architecture.endswith("ForConditionalGeneration") or _text_type(config) not in _FAMILIES:
        return False
    return _has_own_defaults(config) or (
        (whole := _config_class(config)) is not None
        and "vision_config" in config.values | getattr(whole, "sub_configs", {})  # or its default
    )


def language_model_spec(config: ConfigFields, architecture: str) -> DecoderSpec:
    """For a config that `has_native_language_model`."""
    return _language_model(config, architecture, unused=(_OTHER_HALF,))


def with_encoder(
    config: ConfigFields, vision: VisionSpec, unused: tuple[str, ...] = ()
) -> DecoderSpec:
    """For a model in `_TEXT_DEFAULTS`. `unused` matches the tensors of any third part."""
    if not _has_own_defaults(config):
        raise SetupError(
            "In config.json, model_type and that of text_config must be those of its "
            "architecture: restore the model's own file."
        )
    config.skip("text_config", "vision_config", "tie_word_embeddings", "hidden_size")
    architecture = config.values["architectures"][0]
    return replace(_language_model(config, architecture, unused), vision=vision)


def _language_model(
    config: ConfigFields, architecture: str, unused: tuple[str, ...]
) -> DecoderSpec:
    kind, stated = _text_type(config), config.within("text_config").values
    defaults = _TEXT_DEFAULTS[config.values["model_type"]] if _has_own_defaults(config) else None
    if defaults is None:
        default = getattr(_config_class(config), "tie_word_embeddings", None)
    else:
        default = defaults.get("tie_word_embeddings")
    is_tied = config.values.get("tie_word_embeddings", default)
    outer = {} if is_tied is None else {"tie_word_embeddings": is_tied}
    if defaults is None:
        values = parse_config(kind, outer | stated | {"model_type": kind}).to_dict()
    else:
        values = defaults | outer | stated
    text = ConfigFields(values, "text_config.")
    spec = _FAMILIES[kind](text)
    check_unread_fields(text, architecture)
    naming = replace(
        spec.naming,
        body=LANGUAGE_MODEL.body,
        head=LANGUAGE_MODEL.head,
        other_heads=LANGUAGE_MODEL.other_heads,
        other_bodies=(*LANGUAGE_MODEL.other_bodies, "model.text_model."),
        unused=(*spec.naming.unused, *unused),
    )
    return replace(spec, naming=naming, tied_embeddings=spec.tied_embeddings or bool(is_tied))


def without_encoder(spec: DecoderSpec) -> DecoderSpec:
    """For a native vision family whose language model has no family of its own."""
    prefixes = spec.vision.names.prefixes if spec.vision else ()
    unused = (*spec.naming.unused, *(f"^{re.escape(prefix[:-1])}" for prefix in prefixes))
    return replace(spec, vision=None, naming=replace(spec.naming, unused=unused))


def _has_own_defaults(config: ConfigFields) -> bool:
    kind = config.of_type("model_type", "")
    return kind in _TEXT_DEFAULTS and _text_type(config) == _own_text_type(kind)


def _own_text_type(model_type: str) -> str:
    return "deepseek_v3" if model_type == "kimi_k25" else f"{model_type}_text"


def _config_class(config: ConfigFields) -> type | None:
    from transformers import CONFIG_MAPPING  # slow, and text models do without it

    kind = config.of_type("model_type", "")
    return CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401 (it is lazy)


def _text_type(config: ConfigFields) -> str:
    whole = config.of_type("model_type", "")
    default = _own_text_type(whole) if whole in _TEXT_DEFAULTS else ""
    kind: str = config.within("text_config").of_type("model_type", default)
    return _TYPE_ALIASES.get(kind, kind)
