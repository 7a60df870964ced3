"""Kernels that treat each number on its own: activations, sums and scales."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.config.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_COLUMNS = 1024  # one 16-byte load a thread at 16 bits
_SWIGLU_ALPHA, _SWIGLU_LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def gated_activation(gate_up: Tensor, kind: Activation = "silu") -> Tensor:
    return activation(gate_up, kind, is_gated=True)


def activation(x: Tensor, kind: Activation, is_gated: bool = False) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // (1 + is_gated)
    output = x.new_empty(rows, width)
    _activate[(rows, triton.cdiv(width, _COLUMNS))](
        x, output, KIND=kind, IS_GATED=is_gated, WIDTH=width, COLUMNS=_COLUMNS, num_warps=4
    )
    return output


def adjust(
    x: Tensor,
    other: Tensor | None = None,
    factor: float = 1.0,
    soft_cap: float | None = None,
    limit: float | None = None,
) -> None:
    """`Kernels.add`, and then `Kernels.rescale`."""
    rows, width = x.shape
    _adjust[(rows, triton.cdiv(width, _COLUMNS))](
        x, other, float(factor), soft_cap, limit, WIDTH=width, COLUMNS=_COLUMNS, num_warps=4
    )


def scale_by_position(x: Tensor, factors: Tensor, positions: Tensor) -> None:
    rows, width = x.shape
    _scale_by_position[(rows, triton.cdiv(width, _COLUMNS))](
        x, factors, positions, WIDTH=width, COLUMNS=_COLUMNS, num_warps=4
    )


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif KIND == "clamped_swiglu":
        x = tl.where(x > _SWIGLU_LIMIT, _SWIGLU_LIMIT, x)
        x *= tl.sigmoid(x * _SWIGLU_ALPHA)
    else:
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "clamped_swiglu":
        up = tl.clamp(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
    return activate(gate, KIND) * up


@triton.jit
def _activate(
    inputs: tl.tensor,
    output: tl.tensor,
    KIND: tl.constexpr,
    IS_GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    inputs += row * (2 * WIDTH if IS_GATED else WIDTH) + column
    x = tl.load(inputs, inside).to(tl.float32)
    if IS_GATED:
        x = gated(x, tl.load(inputs + WIDTH, inside).to(tl.float32), KIND)
    else:
        x = activate(x, KIND)
    tl.store(output + row * WIDTH + column, x, inside)


@triton.jit
def _adjust(
    values: tl.tensor,
    other: tl.tensor,
    factor: tl.tensor,
    SOFT_CAP: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(values + offsets, inside).to(tl.float32)
    if other is not None:
        x += tl.load(other + offsets, inside).to(tl.float32)
    x *= factor
    if SOFT_CAP is not None:
        x = SOFT_CAP * (2 * tl.sigmoid(x * (2 / SOFT_CAP)) - 1)  # tanh
    if LIMIT is not None:
        x = tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))
    tl.store(values + offsets, x, inside)


@triton.jit
def _scale_by_position(
    values: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    values += row * WIDTH + column
    factor = tl.load(factors + tl.load(positions + row))
    tl.store(values, tl.load(values, inside).to(tl.float32) * factor, inside)
