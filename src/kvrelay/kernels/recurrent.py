"""What a back end provides for recurrent layers: a causal convolution, and a scan over rows.

Both go token by token in float32, so a row's result never depends on how its sequence was cut
into steps. Both move each sequence's state as its `StateMove` says. Padding stores nothing.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch

LENGTH_EPS = 1e-6  # under the root, where the delta rule scales queries and keys to length 1


class StateCells(NamedTuple):
    """Where one layer's part of a state lies, on this rank."""

    memory: Tensor  # the whole pool, as float32 [page, items]
    cells: Tensor  # int32 [cell, 2]: which of a state's pages, and the first item there


class LayerState(NamedTuple):
    # A cell is the last inputs of some consecutive channels: `[taps - 1, channels]`, oldest first.
    convolution: StateCells
    # A cell is `[key_dim, CELL_COLUMNS]` of one head's `[key_dim, value_dim]` matrix.
    matrices: StateCells | None


class Convolution(NamedTuple):
    weights: Tensor  # float32 [taps, channels]; the last tap is for the row itself
    bias: Tensor | None  # float32


class Recurrence(NamedTuple):
    """A head's matrix S decays by exp(-rate * dt), where dt is the softplus of the row's step.

    The gated delta rule then has S += k (beta * (v - k S)), with beta a sigmoid, and with q and k
    of length 1. Mamba-2 has S += k (dt * v). The result is q S, over sqrt(key_dim) for the first
    and plus `skip` * v for the second.
    """

    key_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # float32 [heads]
    step_bias: Tensor  # float32 [heads]
    skip: Tensor | None  # Mamba-2's D. None: this is the delta rule.
    step_limits: tuple[float, float]  # on dt


class RecurrentKernels(ABC):
    @abstractmethod
    def convolve(
        self, x: Tensor, how: Convolution, state: StateCells, batch: ForwardBatch, gated: bool
    ) -> Tensor:
        """The SiLU of the convolution of the first columns of `x`, channel by channel.

        If `gated`, `x` is three parts B, C and x, and the result is C * convolution(B * x).
        """

    @abstractmethod
    def scan(
        self, qkv: Tensor, x: Tensor, how: Recurrence, state: StateCells, batch: ForwardBatch
    ) -> Tensor:
        """`[rows, heads * value_dim]`. Each row of `x` ends with the heads' steps, and for the
        delta rule has their betas, before the sigmoid, ahead of those."""
