"""The language half of a vision model, which is a text family under a prefix."""

from dataclasses import replace
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.families import llama, qwen
from kvrelay.models.families.common import Family
from kvrelay.models.naming import Naming
from kvrelay.models.spec import DecoderSpec
from kvrelay.models.vision.tower import TowerSpec

_BY_TYPE: dict[str, Family] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
}
# As on the hub, and as transformers 5 holds them.
LANGUAGE_MODEL = Naming(
    body="language_model.model.",
    head="language_model.lm_head",
    other_bodies=("model.language_model.", "language_model.", "model.language_model.model."),
    other_heads=("lm_head",),
)


def nested(
    whole: Any, vision: TowerSpec, naming: Naming = LANGUAGE_MODEL, family: Family | None = None
) -> DecoderSpec:
    """`whole` is transformers' config. By default its `text_config` names the family."""
    text = whole.text_config
    if not (family := family or _BY_TYPE.get(text.model_type)):
        raise SetupError(
            f"A language model of the type {text.model_type!r:.60} is not supported behind a "
            f"vision tower: only {', '.join(_BY_TYPE)} are."
        )
    spec = family(ConfigFields(text.to_dict()))
    is_tied = spec.tied_embeddings or getattr(whole, "tie_word_embeddings", False)
    return replace(spec, naming=naming, tied_embeddings=is_tied, vision=vision)
