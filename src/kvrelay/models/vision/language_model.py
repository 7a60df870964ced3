"""The text half of a vision checkpoint, for --language-model-only."""

import re
from dataclasses import replace

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec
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


def has_native_language_model(config: ConfigFields, architecture: str) -> bool:
    """Only in a generating model that transformers knows: other code could change the text half."""
    return (
        architecture.endswith("ForConditionalGeneration")
        and _text_type(config) in _FAMILIES
        and (whole := _config_class(config)) is not None
        and "vision_config" in config.values | getattr(whole, "sub_configs", {})  # or its default
    )


def language_model_spec(config: ConfigFields, architecture: str) -> DecoderSpec:
    """For a config that `has_native_language_model`."""
    kind, stated = _text_type(config), config.within("text_config").values
    default = getattr(_config_class(config), "tie_word_embeddings", None)
    is_tied = config.values.get("tie_word_embeddings", default)
    outer = {} if is_tied is None else {"tie_word_embeddings": is_tied}
    parsed = parse_config(kind, outer | stated | {"model_type": kind})
    text = ConfigFields(parsed.to_dict(), "text_config.")
    spec = _FAMILIES[kind](text)
    check_unread_fields(text, architecture)
    naming = replace(
        spec.naming,
        body=LANGUAGE_MODEL.body,
        head=LANGUAGE_MODEL.head,
        other_heads=LANGUAGE_MODEL.other_heads,
        other_bodies=(*LANGUAGE_MODEL.other_bodies, "model.text_model."),
        unused=(*spec.naming.unused, _OTHER_HALF),
    )
    return replace(spec, naming=naming, tied_embeddings=spec.tied_embeddings or bool(is_tied))


def without_encoder(spec: DecoderSpec) -> DecoderSpec:
    """For a native vision family whose language model has no family of its own."""
    prefixes = spec.vision.names.prefixes if spec.vision else ()
    unused = (*spec.naming.unused, *(f"^{re.escape(prefix[:-1])}" for prefix in prefixes))
    return replace(spec, vision=None, naming=replace(spec.naming, unused=unused))


def _config_class(config: ConfigFields) -> type | None:
    from transformers import CONFIG_MAPPING  # slow, and text models do without it

    kind = config.of_type("model_type", "")
    return CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401 (it is lazy)


def _text_type(config: ConfigFields) -> str:
    kind: str = config.within("text_config").of_type("model_type", "")
    return _TYPE_ALIASES.get(kind, kind)
