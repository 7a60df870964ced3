"""LLaVA's original layout keeps the vision encoder's config, and often its weights, elsewhere."""

import functools
from pathlib import Path
from typing import Any

from kvrelay.config.hf_config import read_config
from kvrelay.config.hub import model_folder
from kvrelay.errors import SetupError

ORIGINAL_ENCODER_PREFIX = "model.vision_tower.vision_tower."


def encoder_folder(folder: Path, weights: bool = False) -> Path | None:
    """`mm_vision_tower` is a folder, which may be relative to the model's, or a hub name."""
    config = read_config(folder) if (folder / "config.json").exists() else {}
    if not (_is_original(config) and isinstance(name := config.get("mm_vision_tower"), str)):
        return None
    return folder / name if (folder / name).is_dir() else _fetched(name, weights)


def with_encoder_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Adds the encoder's config as `vision_config`, so that the weights' id covers it."""
    if not _is_original(config):
        return config
    stored = read_config(folder)
    for name, value in config.items():
        if name.startswith(("mm_", "image_")) and stored.get(name) != value:
            raise SetupError(f"Set {name:.60} in config.json itself: the router reads it there.")
    if (encoder := encoder_folder(folder)) is None:
        raise SetupError("config.json lacks mm_vision_tower: restore the model's own file.")
    whole = read_config(encoder)
    kind = str(whole.get("model_type")).removesuffix("_vision_model") + "_vision_model"
    return config | {"vision_config": (whole.get("vision_config") or whole) | {"model_type": kind}}


def _is_original(config: dict[str, Any]) -> bool:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return name.startswith("Llava") and name.endswith("ForCausalLM")


@functools.cache  # a worker reads its config several times
def _fetched(name: str, weights: bool) -> Path:
    try:
        return model_folder(name, weights=weights)
    except SetupError as error:
        raise SetupError(f"mm_vision_tower in config.json cannot be found. {error}") from error
