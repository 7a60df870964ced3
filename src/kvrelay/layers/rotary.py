"""Rotary position embeddings (RoPE): tables of cosines and sines, computed at load."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvrelay.config.layer_specs import QueryGrowth, RotarySpec
from kvrelay.core.media_layout import AXES
from kvrelay.loader.weight_loader import WeightLoader

_ROWS_AT_ONCE = 1 << 16  # of a table, in float64: Llama 4 Scout's has ten million

# From the spec, the rotated width and the sequence's length, to each pair's angle for one position.
Scaling = Callable[[RotarySpec, int, int], Tensor]


def _frequencies(theta: float, width: int) -> Tensor:
    frequencies: Tensor = 1 / theta ** (torch.arange(0, width, 2).float() / width)
    return frequencies


def _linear(spec: RotarySpec, width: int, length: int) -> Tensor:
    return _frequencies(spec.theta, width) / spec["factor"]


def _llama3(spec: RotarySpec, width: int, length: int) -> Tensor:
    """Slow the pairs that turn few times within the trained length, and blend those between."""
    frequencies = _frequencies(spec.theta, width)
    turns = spec["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = spec["low_freq_factor"], spec["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / spec["factor"], frequencies, kept)


def _yarn(spec: RotarySpec, width: int, length: int) -> Tensor:
    """As `_llama3`, but the blend is even in the pairs, and not in their turns."""

    def pair_that_turns(times: float) -> float:
        wavelength = spec["original_max_position_embeddings"] / times
        return width / 2 * math.log(wavelength / (2 * math.pi), spec.theta)

    first, last = pair_that_turns(spec["beta_fast"]), pair_that_turns(spec["beta_slow"])
    if spec["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    slowed = ((torch.arange(width // 2) - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies = _frequencies(spec.theta, width)
    return torch.lerp(frequencies, frequencies / spec["factor"], slowed)


def _dynamic(spec: RotarySpec, width: int, length: int) -> Tensor:
    """Raise the base by as much as slows the last pair by the stretch."""
    stretch = 1 + spec["factor"] * max(length / spec["max_position_embeddings"] - 1, 0)
    return _frequencies(spec.theta * stretch ** (width / max(width - 2, 1)), width)


def _longrope(spec: RotarySpec, width: int, length: int) -> Tensor:
    divisors = spec.divisors[length > spec["original_max_position_embeddings"]]
    return _frequencies(spec.theta, width) / torch.tensor(divisors)


def _proportional(spec: RotarySpec, width: int, length: int) -> Tensor:
    frequencies = _linear(spec, width, length)
    frequencies[int(spec["proportion"] * width // 2) :] = 0
    return frequencies


_SCALINGS: dict[str, Scaling] = {
    "default": lambda spec, width, length: _frequencies(spec.theta, width),
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def _rotary_table(spec: RotarySpec, dim: int, positions: int) -> Tensor:
    """`[position, dim]`: the cosines of each pair's angle, then the sines.

    With a long threshold, the first so many rows are for sequences within it. The rest are for
    longer ones, whose positions the scheduler offsets by the threshold.
    """
    if threshold := spec.long_threshold(positions):
        long = _table(spec, dim, max(positions, threshold + 1))
        return torch.cat([_table(spec, dim, threshold), long])
    return _table(spec, dim, positions)


def _table(spec: RotarySpec, dim: int, positions: int) -> Tensor:
    frequencies = _SCALINGS[spec.scaling](spec, dim, positions) if dim else torch.empty(0)
    # Angles are float32, as in training. Their cosines go through float64, so that an entry does
    # not depend on the table's length or on which vector lane computed it.
    table = torch.empty(positions, dim)
    for rows in torch.arange(positions).split(_ROWS_AT_ONCE):
        angles = torch.outer(rows.float(), frequencies).double().numpy()
        entries = np.hstack([np.cos(angles), np.sin(angles)]) * spec.gain
        table[rows] = torch.from_numpy(entries).float()
    return table


def shared_rotary_table(loader: WeightLoader, spec: RotarySpec, width: int) -> Tensor:
    """On the device. All layers that rotate `width` dimensions by `spec` share it."""
    positions = loader.spec.context_length
    return loader.constant((spec, width), lambda: _rotary_table(spec, width, positions))


def shared_query_scales(loader: WeightLoader, growth: QueryGrowth) -> Tensor:
    """A factor for each position, on the device."""

    def compute() -> Tensor:
        periods = (np.arange(loader.spec.context_length) + growth.first_position) // growth.period
        return torch.from_numpy(1 + growth.beta * np.log1p(periods)).float()

    return loader.constant(growth, compute)


class MRope:
    """M-RoPE: each section of a head's rotary pairs turns with time, height or width.

    Rows with a position on each axis get spare rows of the rotary table, filled before the step.
    So kernels and captured steps need no change, and equal axes give exactly the plain angles.
    """

    def __init__(self, table: Tensor, spec: RotarySpec, width: int) -> None:
        self._table = table
        self._first_spare = len(table)
        if spec.interleaves_sections:
            turns = (divmod(pair, AXES) for pair in range(width // 2))
            axes = [axis if turn < spec.sections[axis] else 0 for turn, axis in turns]
        else:
            axes = [at % AXES for at, pairs in enumerate(spec.sections) for _ in range(pairs)]
        self._axes = torch.tensor(axes * 2, device=table.device)  # of the cosines, then the sines

    def reserve(self, rows: int) -> None:
        """Before any step is captured, since the table may move."""
        table = self._table
        if (lacking := self._first_spare + rows - len(table)) > 0:
            table.data = torch.cat([table, table.new_zeros(lacking, table.shape[1])])

    def place(self, positions: Tensor, rows: Tensor, placed: Tensor) -> None:
        """Point `positions[rows]` at the angles of `placed`, which is `[row, axis]`."""
        first, stop = self._first_spare, self._first_spare + len(rows)
        self._table[first:stop] = self._table.gather(0, placed.long()[:, self._axes])
        positions[rows] = torch.arange(first, stop, dtype=positions.dtype, device=rows.device)
