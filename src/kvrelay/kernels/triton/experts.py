"""A mixture of experts in six launches, whose sizes follow from the step's rows alone.

A *pair* is one choice of one row. Pairs are sorted into tiles of one expert each, and a program
whose tile is empty returns at once, so only chosen experts' weights are read. Gathering the rows,
the gate and up products and the activation are one kernel. Nothing is added atomically: a row's
results are summed in the order of its choices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.config.layer_specs import Routing
from kvrelay.kernels.experts import ExpertKernels, Experts, Routes
from kvrelay.kernels.quantized import Matrix
from kvrelay.kernels.triton.activation import activate, gated
from kvrelay.kernels.triton.backend import TritonKernels
from kvrelay.kernels.triton.matmul import choose_tile, tile_product
from kvrelay.kernels.triton.matrices import DeviceMatrix
from kvrelay.kernels.triton.per_head import per_head_linear
from kvrelay.kernels.triton.routing import NO_PAIR, choose_experts, sort_into_tiles

_SHORT_TILE, _TALL_TILE = 16, 64
_TILE_COLUMNS = 64
_COMBINE_COLUMNS = 1024


class DeviceStack(NamedTuple):
    stored: DeviceMatrix

    def write(self, index: int, matrix: Matrix, bias: Tensor | None = None) -> None:
        self.stored.write(matrix, bias, index)


class TritonExperts(ExpertKernels[DeviceStack]):
    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels = kernels

    def stack(self, like: Matrix, count: int, has_bias: bool = False) -> DeviceStack:
        dtype, device = self._kernels.weight_dtype, self._kernels.device
        return DeviceStack(DeviceMatrix.empty_like(like, dtype, device, has_bias, count))

    def route(
        self,
        x: Tensor,
        router: DeviceStack,
        bias: Tensor | None,
        routing: Routing,
        gains: Tensor | None = None,
    ) -> Routes:
        return choose_experts(
            per_head_linear(x, router.stored, torch.float32), bias, routing, gains
        )

    def mix(
        self,
        x: Tensor,
        routes: Routes,
        experts: Experts[DeviceStack],
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        (rows, top_k), width = routes.experts.shape, x.shape[1]
        count = experts.down.stored.values.shape[0]
        is_sparse = rows * top_k <= _SHORT_TILE * count and not self._kernels.deterministic
        tile_rows = _SHORT_TILE if is_sparse else _TALL_TILE
        tiles = sort_into_tiles(routes.experts, experts.first, count, tile_rows)

        def grouped(x: Tensor, matrices: DeviceMatrix, activation: str | None) -> Tensor:
            is_gated = activation is not None and experts.is_gated
            tile, outputs = choose_tile(matrices), matrices.outputs // (2 if is_gated else 1)
            y = x.new_empty(rows * top_k, outputs)
            _grouped[(tiles.shape[0], triton.cdiv(outputs, _TILE_COLUMNS))](
                x,
                matrices.operands,
                matrices.bias,
                routes.shares if activation and experts.scales_inputs else None,
                y,
                tiles,
                routes.experts,
                experts.first,
                PAIRS_PER_ROW=top_k if activation else 1,
                ACTIVATION=activation,
                IS_GATED=is_gated,
                INPUTS=matrices.inputs,
                OUTPUTS=outputs,
                FORMAT=matrices.format,
                TILE_ROWS=tile_rows,
                TILE_COLUMNS=_TILE_COLUMNS,
                TILE_DEPTH=tile.depth,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            return y

        inner = grouped(x, experts.gate_up.stored, experts.activation)
        results, out = grouped(inner, experts.down.stored, None), torch.empty_like(x)
        _combine[(rows, triton.cdiv(width, _COMBINE_COLUMNS))](
            results,
            routes.experts,
            None if experts.scales_inputs else routes.shares,
            shared,
            shared_gate,
            out,
            experts.first,
            COUNT=count,
            TOP_K=top_k,
            WIDTH=width,
            COLUMNS=_COMBINE_COLUMNS,
        )
        return out


@triton.jit(do_not_specialize=["first"])
def _grouped(
    x: tl.tensor,
    operands: tl.tuple,
    bias: tl.tensor,
    shares: tl.tensor,
    y: tl.tensor,
    tiles: tl.tensor,
    chosen: tl.tensor,
    first: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """`y` has a row for each pair. If `IS_GATED`, a matrix is gates and then ups.

    `shares` multiply the products, which is the same as multiplying the inputs.
    """
    tiles += tl.program_id(0) * TILE_ROWS
    leader = tl.load(tiles)
    if leader == NO_PAIR:
        return
    expert = tl.load(chosen + leader) - first
    pair = tl.load(tiles + tl.arange(0, TILE_ROWS))[:, None].to(tl.int64)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    x += tl.where(pair == NO_PAIR, leader, pair) // PAIRS_PER_ROW * INPUTS
    STORED: tl.constexpr = 2 * OUTPUTS if IS_GATED else OUTPUTS
    sums = tile_product(x, operands, expert, column, INPUTS, STORED, FORMAT, TILE_DEPTH)
    sums = _adjusted(sums, bias, shares, pair, expert * STORED + column, column < OUTPUTS)
    if IS_GATED:
        up = tile_product(x, operands, expert, column + OUTPUTS, INPUTS, STORED, FORMAT, TILE_DEPTH)
        up = _adjusted(up, bias, shares, pair, expert * STORED + OUTPUTS + column, column < OUTPUTS)
        sums = gated(sums, up, ACTIVATION)
    elif ACTIVATION is not None:
        sums = activate(sums, ACTIVATION)
    tl.store(y + pair * OUTPUTS + column, sums, (pair != NO_PAIR) & (column < OUTPUTS))


@triton.jit
def _adjusted(
    sums: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    pair: tl.tensor,
    output: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    if shares is not None:
        sums *= tl.load(shares + pair, pair != NO_PAIR, other=0.0)
    if bias is not None:
        sums += tl.load(bias + output, inside, other=0.0).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["first"])
def _combine(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    sums = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        expert = tl.load(chosen + pair) - first
        width = tl.where((expert >= 0) & (expert < COUNT), WIDTH, 0)  # 0 if it is held elsewhere
        result = tl.load(results + pair * WIDTH + column, column < width, other=0.0)
        share = 1.0 if shares is None else tl.load(shares + pair)
        sums += share * result.to(tl.float32)
    if shared is not None:
        added = tl.load(shared + row * WIDTH + column, inside).to(tl.float32)
        if shared_gate is not None:
            added *= tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
        sums += added
    tl.store(out + row * WIDTH + column, sums, inside)
