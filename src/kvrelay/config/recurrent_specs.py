"""The recurrent blocks that a layer may have in place of attention, as plain data.

Each keeps a state of fixed size, and no KV: the last inputs of a short causal convolution, and in
most a matrix for each head.
"""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.errors import SetupError


class Heads(NamedTuple):
    """Channels that ranks divide among them, or share if there are fewer heads than ranks."""

    number: int
    dim: int


@dataclass(frozen=True)
class StateShape:
    channels: tuple[Heads, ...]  # of the convolution: queries, keys and values, or just one part
    taps: int
    matrices: int = 0
    key_dim: int = 0
    value_dim: int = 0

    def __post_init__(self) -> None:
        if self.taps < 2 or self.channels[-1].number % self.channels[0].number:
            raise SetupError(
                "In config.json, a recurrent layer needs a convolution over at least 2 tokens, and "
                "key heads or groups that divide its heads: restore the model's own file."
            )


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    """Linear attention by the gated delta rule (GDN), as in Qwen3-Next and Qwen3.5."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def state(self) -> StateShape:
        keys, values = Heads(self.key_heads, self.key_dim), Heads(self.value_heads, self.value_dim)
        return StateShape((keys, keys, values), self.taps, values.number, keys.dim, values.dim)


@dataclass(frozen=True)
class Mamba2Spec:
    heads: int
    head_dim: int
    groups: int  # of heads that share B and C, and are normed together
    state_size: int
    taps: int
    conv_bias: bool
    projection_bias: bool
    step_limits: tuple[float, float]  # `time_step_limit`

    @property
    def state(self) -> StateShape:
        """As linear attention has them: C is the query, B the key and x the value."""
        keys, values = Heads(self.groups, self.state_size), Heads(self.heads, self.head_dim)
        return StateShape((keys, keys, values), self.taps, values.number, keys.dim, values.dim)


@dataclass(frozen=True)
class ShortConvSpec:
    """LFM2's gated convolution."""

    channels: int
    taps: int
    has_bias: bool

    @property
    def state(self) -> StateShape:
        return StateShape((Heads(self.channels, 1),), self.taps)


RecurrentSpec = GatedDeltaNetSpec | Mamba2Spec | ShortConvSpec
