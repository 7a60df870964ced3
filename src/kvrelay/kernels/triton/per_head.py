"""A linear layer with a matrix for each head. With one head, it is a router."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.triton.matmul import choose_tile, tile_product
from kvrelay.kernels.triton.matrices import DeviceMatrix

_TILE_ROWS = 32  # fixed, so that one compiled kernel serves every batch


def per_head_linear(x: Tensor, matrices: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    (rows, width), heads, tile = x.shape, matrices.values.shape[0], choose_tile(matrices)
    y = x.new_empty(rows, heads * matrices.outputs, dtype=dtype)
    grid = (triton.cdiv(rows, _TILE_ROWS), triton.cdiv(matrices.outputs, tile.columns), heads)
    _per_head[grid](
        x,
        matrices.operands,
        matrices.bias,
        y,
        rows,
        HEADS=heads,
        HEAD_WIDTH=width // heads,
        INPUTS=matrices.inputs,
        OUTPUTS=matrices.outputs,
        FORMAT=matrices.format,
        TILE_ROWS=_TILE_ROWS,
        TILE_COLUMNS=tile.columns,
        TILE_DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _per_head(
    x: tl.tensor,
    operands: tl.tuple,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    head = tl.program_id(2)
    x += (tl.minimum(row, rows - 1) * HEADS + head) * HEAD_WIDTH
    sums = tile_product(x, operands, head, column, INPUTS, OUTPUTS, FORMAT, TILE_DEPTH)
    if bias is not None:
        sums += tl.load(bias + head * OUTPUTS + column, column < OUTPUTS).to(tl.float32)
    tl.store(y + (row * HEADS + head) * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))
