"""A batch-invariant linear layer.

cuBLAS picks its algorithm by the number of rows, and with it the order of each sum. Here the tile
depends on the weight alone, so one compiled kernel serves every batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_BAND = 8  # row tiles that run side by side, so that they share each weight tile in L2
_WIDE = 128 * 100  # outputs from which even 128 columns a program occupy most multiprocessors


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def _choose_tile(matrix: Tensor) -> _Tile:
    if matrix.dtype == torch.float32:  # no tensor cores
        return _Tile(rows=64, columns=64, depth=32, warps=4, stages=2)
    if matrix.shape[0] >= _WIDE:
        return _Tile(rows=128, columns=128, depth=64, warps=4, stages=3)
    return _Tile(rows=128, columns=64, depth=64, warps=4, stages=4)


def invariant_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], matrix.shape
    tile = _choose_tile(matrix)
    y = x.new_empty(rows, outputs)
    _linear[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns),)](
        x,
        matrix,
        bias,
        y,
        rows,
        inputs,
        outputs,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        TILE_DEPTH=tile.depth,
        BAND=_BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    band_programs = BAND * tl.cdiv(outputs, TILE_COLUMNS)
    band_top = tl.program_id(0) // band_programs * BAND
    band_height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - band_top, BAND)
    place = tl.program_id(0) % band_programs
    row = (band_top + place % band_height).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = (place // band_height).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    row, column = row[:, None], column[None, :]

    depth = tl.arange(0, TILE_DEPTH)
    # Past an edge, a tile repeats the last row or column, and those sums are not stored.
    x += tl.minimum(row, rows - 1) * inputs + depth[None, :]
    matrix += tl.minimum(column, outputs - 1) * inputs + depth[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, inputs, TILE_DEPTH):
        inside = depth < inputs - start
        activations = tl.load(x + start, inside[None, :], other=0.0)
        weights = tl.load(matrix + start, inside[:, None], other=0.0)
        sums = tl.dot(activations, weights, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, column < outputs).to(tl.float32)
    tl.store(y + row * outputs + column, sums, (row < rows) & (column < outputs))
