"""Rotary position angles, fixed at load."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.models.config_fields import ConfigFields
from kvrelay.models.spec import RotarySpec


def _linear(frequencies: Tensor, factor: float) -> Tensor:
    return frequencies / factor


def _llama3(
    frequencies: Tensor, factor: float, low_turns: float, high_turns: float, trained_length: float
) -> Tensor:
    """Slow the pairs that turn few times within the trained length, and blend those between."""
    turns = trained_length * frequencies / (2 * math.pi)
    kept = ((turns - low_turns) / (high_turns - low_turns)).clamp(0, 1)
    return torch.lerp(frequencies / factor, frequencies, kept)


# Each scaling, with the config fields that are its arguments.
_SCALINGS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "default": (lambda frequencies: frequencies, ()),
    "linear": (_linear, ("factor",)),
    "llama3": (
        _llama3,
        ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    ),
}


def rotary_spec(config: ConfigFields) -> RotarySpec:
    """Reads both spellings: `rope_parameters`, and the older `rope_theta` and `rope_scaling`."""
    rope = config.of_type("rope_scaling", {}) or config.of_type("rope_parameters", {})
    scaling = str(rope.get("rope_type") or rope.get("type") or "default")
    if scaling not in _SCALINGS:
        raise SetupError(f"Rope scaling {scaling!r} is not supported: use {', '.join(_SCALINGS)}.")
    fields = ConfigFields(config.values | rope)
    if fields.number("partial_rotary_factor", 1) != 1:
        raise SetupError("A partial_rotary_factor other than 1 is not supported.")
    parameters = tuple((name, fields.number(name)) for name in _SCALINGS[scaling][1])
    return RotarySpec(fields.number("rope_theta", 10000), scaling, parameters)


def rotary_table(spec: RotarySpec, dim: int, positions: int) -> Tensor:
    """`[position, dim]`: the cosines of each pair's angle, then the sines."""
    frequencies = 1 / spec.theta ** (torch.arange(0, dim, 2).float() / dim)
    frequencies = _SCALINGS[spec.scaling][0](frequencies, *(value for _, value in spec.parameters))
    # Angles are float32, as in training. Their cosines go through float64, so that an entry does
    # not depend on the table's length or on which vector lane computed it.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double().numpy()
    return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])).float()
