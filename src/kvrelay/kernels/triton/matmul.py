"""A batch-invariant linear layer, which also serves quantized weights.

cuBLAS picks its algorithm by the number of rows, and with it the order of each sum. Here the tile
depends on the weight alone, so one compiled kernel serves every batch. Quantized weights are
widened to the activations' type in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.quantized import Format
from kvrelay.kernels.triton.matrices import NVFP4_RUN, SCATTERED, DeviceMatrix

_BAND = 8  # row tiles that run side by side, so that they share each weight tile in L2
_WIDE = 128 * 100  # outputs from which even 128 columns a program occupy most multiprocessors
_FEW_ROWS = 32

_DENSE, _INT8 = tl.constexpr(Format.DENSE.value), tl.constexpr(Format.INT8.value)
_UINT4, _FP8 = tl.constexpr(Format.UINT4.value), tl.constexpr(Format.FP8.value)
_NVFP4, _MXFP4 = tl.constexpr(Format.NVFP4.value), tl.constexpr(Format.MXFP4.value)
_SCATTERED, _NVFP4_RUN = tl.constexpr(SCATTERED), tl.constexpr(NVFP4_RUN)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tile(matrix: DeviceMatrix) -> Tile:
    if matrix.kind != Format.DENSE:
        return Tile(rows=128, columns=64, depth=max(matrix.run, 32), warps=4, stages=3)
    if matrix.values.dtype == torch.float32:  # no tensor cores
        return Tile(rows=64, columns=64, depth=32, warps=4, stages=2)
    if matrix.outputs >= _WIDE:
        return Tile(rows=128, columns=128, depth=64, warps=4, stages=3)
    return Tile(rows=128, columns=64, depth=64, warps=4, stages=4)


def invariant_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    stored = DeviceMatrix(matrix[None], bias, matrix.shape[1])
    return _launch(x, stored, choose_tile(stored))


def quantized_linear(x: Tensor, matrix: DeviceMatrix, invariant: bool) -> Tensor:
    tile = choose_tile(matrix)
    if not invariant and len(x) <= _FEW_ROWS:  # bound by memory: more programs keep more in flight
        tile = tile._replace(rows=_FEW_ROWS, columns=32, stages=5)
    return _launch(x, matrix, tile)


def quantized_embed(table: DeviceMatrix, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty(len(tokens), table.inputs, dtype=dtype, device=tokens.device)
    depth = choose_tile(table).depth
    _embed[(len(tokens), triton.cdiv(table.inputs, depth))](
        table.operands, tokens, out, table.inputs, table.outputs, table.format, depth, num_warps=1
    )
    return out


def _launch(x: Tensor, matrix: DeviceMatrix, tile: Tile) -> Tensor:
    rows, outputs = len(x), matrix.outputs
    y = x.new_empty(rows, outputs)
    _linear[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns),)](
        x,
        matrix.operands,
        matrix.bias,
        y,
        rows,
        matrix.inputs,
        outputs,
        FORMAT=matrix.format,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        TILE_DEPTH=tile.depth,
        BAND=_BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """An A100 has no such type. These bits are a half, but for the bias."""
    bits = (codes.to(tl.uint16) & 0x7F) << 7 | (codes.to(tl.uint16) & 0x80) << 8
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    bits = (codes.to(tl.uint16) & 7) << 9 | (codes.to(tl.uint16) & 8) << 12
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def _load_weights(
    operands: tl.tuple,
    expert: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`[DEPTH, columns]` from input `start` on. Past the last input they are finite."""
    values, scales, zeros, groups, global_scales = operands
    KIND: tl.constexpr = FORMAT - _SCATTERED if FORMAT >= _SCATTERED else FORMAT
    IS_FP4: tl.constexpr = (KIND == _NVFP4) | (KIND == _MXFP4)
    depth = start + tl.arange(0, DEPTH)[:, None]
    output = column.to(tl.int64) + expert * outputs
    if KIND == _DENSE:
        weights = tl.load(values + output * inputs + depth, depth < inputs, other=0.0)
    else:
        if KIND == _UINT4 or IS_FP4:
            width = tl.cdiv(inputs, 32) * 16
            pair = start // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
            pairs = tl.load(values + tl.trans(output) * width + pair, pair < width, other=0)
            codes = tl.trans(tl.interleave(pairs & 15, pairs >> 4))
        else:
            width = tl.cdiv(inputs, 16) * 16
            codes = tl.load(values + output * width + depth, depth < width, other=0)
        if FORMAT >= _SCATTERED:
            group = tl.minimum(depth, inputs - 1)
        elif KIND == _NVFP4:
            runs = tl.arange(0, DEPTH // _NVFP4_RUN)[:, None]
            group = tl.minimum(start + runs * _NVFP4_RUN, inputs - 1)
        else:
            group = start
        place = tl.load(groups + expert * inputs + group).to(tl.int64) * outputs + column
        if KIND == _INT8:
            steps = codes.to(tl.int8, bitcast=True).to(tl.float32)
        elif KIND == _FP8:
            steps = _from_e4m3(codes)
        elif IS_FP4:
            steps = _from_e2m1(codes)
        else:
            steps = (codes.to(tl.int16) - tl.load(zeros + place)).to(tl.float32)
        scale = tl.load(scales + place)
        if KIND == _NVFP4:
            scale = _from_e4m3(scale) * tl.load(global_scales + output)
            if FORMAT < _SCATTERED:
                spread = tl.broadcast_to(
                    scale[:, None, :], (DEPTH // _NVFP4_RUN, _NVFP4_RUN, column.shape[1])
                )
                scale = tl.reshape(spread, (DEPTH, column.shape[1]))
        elif KIND == _MXFP4:  # the least scale, 2^-127, becomes 0
            scale = (scale.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        weights = steps * scale.to(tl.float32)
    return weights


@triton.jit
def tile_product(
    x_rows: tl.tensor,
    operands: tl.tuple,
    expert: tl.tensor,
    column: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Float32 sums, with no bias, for `[rows, 1]` pointers to rows and `[1, columns]` outputs.

    `TILE_DEPTH` is `choose_tile`'s. Past the edge, the last column is repeated.
    """
    column = tl.minimum(column, outputs - 1)
    depth = tl.arange(0, TILE_DEPTH)[None, :]
    sums = tl.zeros((x_rows.shape[0], column.shape[1]), tl.float32)
    for start in range(0, inputs, TILE_DEPTH):
        activations = tl.load(x_rows + start + depth, depth < inputs - start, other=0.0)
        weights = _load_weights(
            operands, expert, column, start, inputs, outputs, FORMAT, TILE_DEPTH
        )
        sums = tl.dot(activations, weights.to(activations.dtype), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    operands: tl.tuple,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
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

    # Past the edge, a tile repeats the last row, and those sums are not stored.
    x += tl.minimum(row, rows - 1) * inputs
    sums = tile_product(x, operands, 0, column, inputs, outputs, FORMAT, TILE_DEPTH)
    if bias is not None:
        sums += tl.load(bias + column, column < outputs).to(tl.float32)
    tl.store(y + row * outputs + column, sums, (row < rows) & (column < outputs))


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _embed(
    operands: tl.tuple,
    tokens: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    token = tl.load(tokens + row + tl.zeros((1, 1), tl.int32))
    weights = _load_weights(operands, 0, token, start, inputs, outputs, FORMAT, DEPTH)
    depth = start + tl.arange(0, DEPTH)[:, None]
    tl.store(out + row * inputs + depth, weights, depth < inputs)
