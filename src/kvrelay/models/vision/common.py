"""What vision families share: reading the nested config, and the spec of the language model.

Their nested parts omit every default, so either transformers parses them or a family lists those.
"""

import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.model_spec import DecoderSpec, VisionSpec
from kvrelay.config.weight_names import Naming
from kvrelay.errors import SetupError
from kvrelay.models.common import Family
from kvrelay.models.config_checks import check_unread_fields
from kvrelay.models.dense.llama import llama
from kvrelay.models.dense.mistral import ministral3, mistral
from kvrelay.models.dense.qwen2 import qwen2
from kvrelay.models.dense.qwen3 import qwen3

_FOR_TRAINING = ("initializer_range", "initializer_factor", "attention_dropout")
TEXT_FAMILIES: dict[str, Family] = {
    "llama": llama,
    "ministral3": ministral3,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
}
# As on the hub, and as transformers 5 holds them.
LANGUAGE_MODEL = Naming(
    body="language_model.model.",
    head="language_model.lm_head",
    other_bodies=("model.language_model.", "language_model.", "model.language_model.model."),
    other_heads=("lm_head",),
)


@dataclass(frozen=True)
class ProjectorSpec:
    """An MLP from the backbone's features to the decoder's hidden size."""

    linears: tuple[str, ...]  # the names of its layers, each with its dot
    outputs: int
    activation: str = "gelu"
    has_bias: bool = True


def vision_model_spec(
    whole: Any, vision: VisionSpec, naming: Naming = LANGUAGE_MODEL, family: Family | None = None
) -> DecoderSpec:
    """`whole` is transformers' config. By default its `text_config` names the family."""
    text = whole.text_config
    if not (family := family or TEXT_FAMILIES.get(text.model_type)):
        raise SetupError(
            f"A language model of the type {text.model_type!r:.60} is not supported behind a "
            f"vision encoder: only {', '.join(TEXT_FAMILIES)} are. --language-model-only may "
            "still serve its text."
        )
    spec = family(ConfigFields(text.to_dict()))
    is_tied = spec.tied_embeddings or getattr(whole, "tie_word_embeddings", False)
    return replace(spec, naming=naming, tied_embeddings=is_tied, vision=vision)


def parse_config(model_type: str, values: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING  # slow, and text models do without it

    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(values)))
    except Exception as error:  # transformers raises every kind
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise SetupError(
            f"Transformers cannot read config.json as that of {model_type!r:.60}. {reason:.400}"
        ) from error


def read_vision_model_config(config: ConfigFields, model_type: str) -> Any:
    """Transformers' config object. All the fields that its class declares count as read."""
    whole = parse_config(model_type, config.values)
    config.skip(*_own_fields(whole), "vocab_size", "hidden_size", "ignore_index")
    return whole


def config_to_json(config: Any) -> str:
    """For `VisionSpec.config`: the same for a config however it was saved."""
    names = (name for name in _own_fields(config) if name not in _FOR_TRAINING)
    values = {name: getattr(config, name) for name in names}
    return json.dumps(values | {"model_type": config.model_type}, sort_keys=True)


def encoder_fields(vision: ConfigFields, **defaults: Any) -> dict[str, Any]:
    """Those fields of a `vision_config`, without transformers. Any others must be read first."""
    readers: dict[type, Any] = {int: vision.size, float: vision.number}
    values = {
        name: readers.get(type(default), vision.of_type)(name, default)
        for name, default in defaults.items()
    }
    check_unread_fields(vision, "The vision encoder")
    return values


def axial_rope(vision: ConfigFields, theta: float) -> dict[str, Any]:
    """The `rope_parameters` of an encoder whose patches turn with their row and their column."""
    vision.skip("rope_parameters")
    rope = vision.within("rope_parameters")
    rope.choice("rope_type", "axial", "default")
    theta = rope.number("rope_theta", vision.number("rope_theta", theta))
    return {"rope_parameters": {"rope_type": "axial", "rope_theta": theta}}


def feature_depths(config: Any, layers: int | Sequence[int]) -> tuple[int, ...]:
    """After how many layers features are taken. `layers` index transformers' `hidden_states`."""
    every = range(config.num_hidden_layers + 1)
    try:
        return tuple(every[at] for at in ([layers] if isinstance(layers, int) else layers))
    except IndexError as error:
        raise SetupError(f"The vision encoder has no layer {layers!r:.60} to select.") from error


def llava_projector(whole: Any) -> ProjectorSpec:
    """As transformers' LLaVA classes have it."""
    linears, outputs = ("linear_1.", "linear_2."), whole.text_config.hidden_size
    activation, has_bias = whole.projector_hidden_act, whole.multimodal_projector_bias
    return ProjectorSpec(linears, outputs, activation, has_bias)


def _own_fields(config: Any) -> list[str]:
    from transformers import PreTrainedConfig

    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [field.name for field in dataclasses.fields(config) if field.name not in inherited]
