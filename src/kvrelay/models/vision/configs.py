"""A vision model's config.json, as transformers reads it: its nested parts omit their defaults."""

import copy
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.vision.products import ATTENTION

_FOR_TRAINING = ("initializer_range", "initializer_factor", "attention_dropout")


def parsed(model_type: str, values: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING  # slow, and text models do without it

    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(values)))
    except Exception as error:  # transformers raises every kind
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise SetupError(
            f"Transformers cannot read config.json as that of {model_type!r:.60}. {reason:.400}"
        ) from error


def whole_config(config: ConfigFields, model_type: str) -> Any:
    """Its class decides what the model reads, so its fields are not left over."""
    whole = parsed(model_type, config.values)
    config.skip(*_own_fields(whole), "vocab_size", "hidden_size", "ignore_index")
    return whole


def frozen(config: Any) -> str:
    """For a tower's spec: the same for a config however it was saved."""
    names = (name for name in _own_fields(config) if name not in _FOR_TRAINING)
    values = {name: getattr(config, name) for name in names}
    return json.dumps(values | {"model_type": config.model_type}, sort_keys=True)


def thawed(config: str, config_class: Any = None, **changes: Any) -> Any:
    """For building a module. `config_class` is for one that transformers knows by no type."""
    values = json.loads(config) | changes | {"attn_implementation": ATTENTION}
    model_type = values.pop("model_type")
    return config_class(**values) if config_class else parsed(model_type, values)


def _own_fields(config: Any) -> list[str]:
    from transformers import PreTrainedConfig

    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [field.name for field in dataclasses.fields(config) if field.name not in inherited]
