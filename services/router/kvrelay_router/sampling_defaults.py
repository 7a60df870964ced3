"""The sampling options that a model's authors recommend, for requests that leave them out."""

import json
from dataclasses import replace
from pathlib import Path

from kvrelay.errors import InvalidRequest, SetupError
from kvrelay_router.options import Sampling

_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "temperature": (int, float),
    "top_k": (int,),
    "top_p": (int, float),
    "min_p": (int, float),
    "repetition_penalty": (int, float),
}


def read_sampling_defaults(model_folder: Path) -> Sampling:
    """Call it after loading the tokenizer, which reports a file that is not a JSON object."""
    path = model_folder / "generation_config.json"
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    stated = {name: config[name] for name in _OPTION_TYPES if config.get(name) is not None}
    advice = "Repair it, or pass --sampling-defaults openai."
    for name, value in stated.items():
        if type(value) not in _OPTION_TYPES[name]:
            raise SetupError(f"In {path}, {name} cannot be {value!r}. {advice}")
    try:
        return Sampling(**stated)
    except InvalidRequest as error:
        raise SetupError(f"In {path}, {error.message} {advice}") from None


def with_defaults(sampling: Sampling, defaults: Sampling) -> Sampling:
    missing = {
        name: default
        for name in _OPTION_TYPES
        if getattr(sampling, name) is None and (default := getattr(defaults, name)) is not None
    }
    return replace(sampling, **missing) if missing else sampling
