"""Recurrent layers on Triton. A program takes some cells of one sequence through all its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.config.cache_layout import CELL_COLUMNS
from kvrelay.core.step_arrays import NO_STATE, StateMove
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.recurrent import (
    LENGTH_EPS,
    Convolution,
    Recurrence,
    RecurrentKernels,
    StateCells,
)

_NO_STATE = tl.constexpr(NO_STATE)
_MOVE_FIELDS = tl.constexpr(len(StateMove._fields))
_COLUMNS = tl.constexpr(CELL_COLUMNS)
_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
_TILE_ROWS = 8
_TILE_CHANNELS = 128


class TritonRecurrent(RecurrentKernels):
    def convolve(
        self, x: Tensor, how: Convolution, state: StateCells, batch: ForwardBatch, gated: bool
    ) -> Tensor:
        assert batch.states
        (rows, width), (taps, channels) = x.shape, how.weights.shape
        out = x.new_empty(rows, channels)
        _convolve[batch.kv_lengths.shape[0], triton.cdiv(channels, _TILE_CHANNELS)](
            x,
            how.weights,
            how.bias,
            out,
            *state,
            *batch.states,
            batch.row_starts,
            WIDTH=width,
            CHANNELS=channels,
            CELL_CHANNELS=channels // state.cells.shape[0],
            TAPS=taps,
            GATED=gated,
            PAGE_ITEMS=state.memory.stride(0),
            PADDED_PAST=triton.next_power_of_2(taps - 1),
            TILE_ROWS=_TILE_ROWS,
            TILE_CHANNELS=_TILE_CHANNELS,
            num_warps=4,
        )
        return out

    def scan(
        self, qkv: Tensor, x: Tensor, how: Recurrence, state: StateCells, batch: ForwardBatch
    ) -> Tensor:
        assert batch.states
        (rows, width), heads = x.shape, how.rates.shape[0]
        out = x.new_empty(rows, heads * how.value_dim)
        _scan[batch.kv_lengths.shape[0], state.cells.shape[0]](
            qkv,
            x,
            how.rates,
            how.step_bias,
            how.skip,
            out,
            *state,
            *batch.states,
            batch.row_starts,
            WIDTH=width,
            HEADS=heads,
            KEY_HEADS=how.key_heads,
            KEY_DIM=how.key_dim,
            VALUE_DIM=how.value_dim,
            MIN_STEP=how.step_limits[0],
            MAX_STEP=min(how.step_limits[1], torch.finfo(torch.float32).max),
            PAGE_ITEMS=state.memory.stride(0),
            PADDED_KEY=triton.next_power_of_2(how.key_dim),
            num_warps=2,
        )
        return out


@triton.jit
def _move_of(moves: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each field as a `[1, 1]` tile, since they go into masks."""
    at = moves + sequence * _MOVE_FIELDS + tl.zeros((1, 1), tl.int32)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def _cell_start(
    cells: tl.tensor, pages: tl.tensor, state: tl.tensor, cell: tl.tensor, PAGE_ITEMS: tl.constexpr
) -> tl.tensor:
    """Within the pool. For `NO_STATE` it is somewhere that the caller must not touch."""
    page = tl.load(pages + tl.maximum(state, 0) + tl.load(cells + 2 * cell))
    return page.to(tl.int64) * PAGE_ITEMS + tl.load(cells + 2 * cell + 1)


@triton.jit
def _inputs(
    x: tl.tensor,
    past: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    has_past: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CELL_CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """At rows of one sequence. Negative ones come from its state."""
    is_new = mask & (row >= 0)
    new = tl.load(x + row * WIDTH, is_new, other=0.0).to(tl.float32)
    if GATED:
        new *= tl.load(x + row * WIDTH + 2 * CHANNELS, is_new, other=0.0).to(tl.float32)
    old = tl.load(past + (row + TAPS - 1) * CELL_CHANNELS, mask & (row < 0) & has_past, other=0.0)
    return tl.where(row >= 0, new, old)


@triton.jit(do_not_specialize=["pages", "moves", "row_starts"])
def _convolve(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    cells: tl.tensor,
    pages: tl.tensor,
    moves: tl.tensor,
    row_starts: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CELL_CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    PAGE_ITEMS: tl.constexpr,
    PADDED_PAST: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    source, live, kept_rows, snapshot, snapshot_rows = _move_of(moves, sequence)
    first = tl.load(row_starts + sequence).to(tl.int64)
    rows = tl.load(row_starts + sequence + 1) - first
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    inside = channel < CHANNELS
    cell = tl.minimum(channel, CHANNELS - 1) // CELL_CHANNELS
    memory += channel % CELL_CHANNELS
    past, has_past = (
        memory + _cell_start(cells, pages, source, cell, PAGE_ITEMS),
        source != _NO_STATE,
    )
    x += first * WIDTH + channel

    for start in range(0, rows, TILE_ROWS):
        row = start + tl.arange(0, TILE_ROWS)[:, None].to(tl.int64)
        mask = inside & (row < rows)
        sums = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
        if bias is not None:
            sums += tl.load(bias + channel, inside)
        for tap in tl.static_range(TAPS):
            earlier = row + (tap + 1 - TAPS)
            sums += tl.load(weights + tap * CHANNELS + channel, inside) * _inputs(
                x, past, earlier, mask, has_past, WIDTH, CHANNELS, CELL_CHANNELS, TAPS, GATED
            )
        if GATED:
            sums *= tl.load(x + row * WIDTH + CHANNELS, mask).to(tl.float32)
        else:
            sums *= tl.sigmoid(sums)
        tl.store(out + (first + row) * CHANNELS + channel, sums, mask)

    age = tl.arange(0, PADDED_PAST)[:, None].to(tl.int64)
    in_state, back = inside & (age < TAPS - 1), age + (1 - TAPS)
    kept = _inputs(
        x, past, kept_rows + back, in_state, has_past, WIDTH, CHANNELS, CELL_CHANNELS, TAPS, GATED
    )
    copy = _inputs(
        x,
        past,
        snapshot_rows + back,
        in_state,
        has_past,
        WIDTH,
        CHANNELS,
        CELL_CHANNELS,
        TAPS,
        GATED,
    )
    tl.debug_barrier()  # the live state is usually also the source
    to_live = _cell_start(cells, pages, live, cell, PAGE_ITEMS)
    tl.store(memory + to_live + age * CELL_CHANNELS, kept, in_state & (live != _NO_STATE))
    to_snapshot = _cell_start(cells, pages, snapshot, cell, PAGE_ITEMS)
    tl.store(memory + to_snapshot + age * CELL_CHANNELS, copy, in_state & (snapshot != _NO_STATE))


@triton.jit(do_not_specialize=["pages", "moves", "row_starts"])
def _scan(
    qkv: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    cells: tl.tensor,
    pages: tl.tensor,
    moves: tl.tensor,
    row_starts: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MIN_STEP: tl.constexpr,
    MAX_STEP: tl.constexpr,
    PAGE_ITEMS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    HEAD_CELLS: tl.constexpr = (VALUE_DIM + _COLUMNS - 1) // _COLUMNS
    sequence, cell = tl.program_id(0), tl.program_id(1)
    source, live, kept_rows, snapshot, snapshot_rows = _move_of(moves, sequence)
    first = tl.load(row_starts + sequence).to(tl.int64)
    rows = tl.load(row_starts + sequence + 1) - first
    head, dim = cell // HEAD_CELLS, tl.arange(0, PADDED_KEY)
    column = cell % HEAD_CELLS * _COLUMNS + tl.arange(0, _COLUMNS)
    memory += dim[:, None] * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    in_cell = dim[:, None] < KEY_DIM
    to_live = memory + _cell_start(cells, pages, live, cell, PAGE_ITEMS)
    to_snapshot = memory + _cell_start(cells, pages, snapshot, cell, PAGE_ITEMS)
    from_source = memory + _cell_start(cells, pages, source, cell, PAGE_ITEMS)
    matrix = tl.load(from_source, in_cell & (source != _NO_STATE), other=0.0)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)

    for done in range(rows + 1):
        tl.store(to_live, matrix, in_cell & (kept_rows == done) & (live != _NO_STATE))
        tl.store(to_snapshot, matrix, in_cell & (snapshot_rows == done) & (snapshot != _NO_STATE))
        if done < rows:
            row = first + done
            inputs = qkv + row * (2 * KEYS + HEADS * VALUE_DIM)
            queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + dim
            query = tl.load(queries, dim < KEY_DIM, other=0.0).to(tl.float32)
            key = tl.load(queries + KEYS, dim < KEY_DIM, other=0.0).to(tl.float32)
            values = inputs + 2 * KEYS + head * VALUE_DIM + column
            value = tl.load(values, column < VALUE_DIM, other=0.0).to(tl.float32)
            steps = x + (row + 1) * WIDTH - HEADS + head
            step = tl.clamp(_softplus(tl.load(steps).to(tl.float32) + bias), MIN_STEP, MAX_STEP)
            matrix *= tl.exp(-rate * step)
            if skip is None:
                key *= tl.rsqrt(tl.sum(key * key, axis=0) + _LENGTH_EPS)
                query *= tl.rsqrt((tl.sum(query * query, axis=0) + _LENGTH_EPS) * KEY_DIM)
                beta = tl.sigmoid(tl.load(steps - HEADS).to(tl.float32))
                written = beta * (value - tl.sum(key[:, None] * matrix, axis=0))
            else:
                written = step * value
            matrix += key[:, None] * written[None, :]
            result = tl.sum(query[:, None] * matrix, axis=0)
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(out + (row * HEADS + head) * VALUE_DIM + column, result, column < VALUE_DIM)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """1 + e would round a small e away, so there log(1 + e) is taken from its series."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
