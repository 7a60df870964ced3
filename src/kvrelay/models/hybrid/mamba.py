"""What the families with Mamba-2 layers share."""

import math

from kvrelay.config.hf_config import ConfigFields
from kvrelay.config.recurrent_specs import Mamba2Spec
from kvrelay.config.weight_names import Fusion

_NO_LIMIT = 1e38  # Nemotron 3 Ultra states the largest float64, which float32 cannot hold


def step_limits(config: ConfigFields) -> tuple[float, float]:
    """The other time_step fields only initialize weights."""
    config.skip(*(name for name in config.values if name.startswith("time_step_")))
    match config.values.get("time_step_limit") or [0, math.inf]:
        case [int() | float() as low, {"__float__": "Infinity"}]:  # as transformers 5 saves it
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if low <= high:
            return float(low), float(high) if high < _NO_LIMIT else math.inf
    raise config.unsupported("time_step_limit", "only a lower and an upper limit")


def fused_input(block: Mamba2Spec) -> Fusion:
    inner, keys = block.heads * block.head_dim, block.groups * block.state_size
    parts = {"z": inner, "x": inner, "b": keys, "c": keys, "dt": block.heads}
    return Fusion("in_proj", tuple((f"in_proj_{name}", size) for name, size in parts.items()))
