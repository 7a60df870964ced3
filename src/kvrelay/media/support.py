"""Which models take media. The router reads this, so it loads no family and no decoder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kvrelay.media.prompt import Kind


@dataclass(frozen=True, slots=True)
class MediaSupport:
    family: str  # `module:class`, in `kvrelay.media.families`
    placeholders: Mapping[Kind, str]  # the kinds it takes, and what stands for one item in text
    options: tuple[str, ...] = ()  # that the family reads, besides those of video
    new_tokens: tuple[str, ...] = ()  # special tokens to add, in order, if the tokenizer lacks them


_BY_MODEL_TYPE: dict[str, MediaSupport] = {
    "idefics3": MediaSupport("idefics3:Idefics3", {"image": "<image>"}),
    "smolvlm": MediaSupport("idefics3:Idefics3", {"image": "<image>"}),
}
_BY_ARCHITECTURE: dict[str, MediaSupport] = {}  # wins, for layouts that share a model type


def media_support(folder: Path) -> MediaSupport | None:
    """None for a model that takes only text."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError:
        return None
    architecture = (config.get("architectures") or [""])[0]
    return _BY_ARCHITECTURE.get(architecture) or _BY_MODEL_TYPE.get(config.get("model_type"))
