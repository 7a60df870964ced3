"""Recurrent layers in plain torch, one sequence and one row at a time."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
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


class ReferenceRecurrent(RecurrentKernels):
    def convolve(
        self, x: Tensor, how: Convolution, state: StateCells, batch: ForwardBatch, gated: bool
    ) -> Tensor:
        taps, channels = how.weights.shape
        inputs = x[:, :channels].float()
        inputs = inputs * x[:, 2 * channels :] if gated else inputs
        cells, sums = len(state.cells), torch.empty_like(inputs)
        weights = how.weights.view(taps, cells, -1).transpose(0, 1)

        def advance(past: Tensor, row: int) -> Tensor:
            window = torch.cat([past, inputs[row].view(cells, 1, -1)], dim=1)
            sums[row] = (window * weights).sum(1).flatten()
            return window[:, 1:]

        _run(state, (cells, taps - 1, channels // cells), batch, advance)
        if how.bias is not None:
            sums += how.bias
        return (sums * x[:, channels : 2 * channels] if gated else F.silu(sums)).to(x.dtype)

    def scan(
        self, qkv: Tensor, x: Tensor, how: Recurrence, state: StateCells, batch: ForwardBatch
    ) -> Tensor:
        rows, heads, key_width = len(x), len(how.rates), how.key_heads * how.key_dim
        pairs = qkv[:, : 2 * key_width].float().view(rows, 2, how.key_heads, how.key_dim)
        if how.skip is None:
            pairs = pairs * (pairs.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()
        # Vectors are shaped to go with a state of [head, cell, key_dim, CELL_COLUMNS].
        pairs = pairs.repeat_interleave(heads // how.key_heads, dim=2)[:, :, :, None, :, None]
        queries, keys = pairs.unbind(1)
        given = qkv[:, 2 * key_width :].float().view(rows, heads, how.value_dim)
        values = F.pad(given, (0, -how.value_dim % CELL_COLUMNS))
        values = values.view(rows, heads, -1, 1, CELL_COLUMNS)
        steps = F.softplus(x[:, -heads:].float() + how.step_bias).clamp(*how.step_limits)
        gains = x[:, -2 * heads : -heads].float().sigmoid() if how.skip is None else steps
        decays, results = (-how.rates * steps).exp(), torch.empty_like(values)

        def advance(matrix: Tensor, row: int) -> Tensor:
            matrix, written = matrix * decays[row].view(-1, 1, 1, 1), values[row]
            if how.skip is None:
                written = written - (keys[row] * matrix).sum(2, keepdim=True)
            matrix = matrix + keys[row] * written * gains[row].view(-1, 1, 1, 1)
            results[row] = (queries[row] * matrix).sum(2, keepdim=True)
            return matrix

        _run(state, (heads, values.shape[2], how.key_dim, CELL_COLUMNS), batch, advance)
        out = results.view(rows, heads, -1)[:, :, : how.value_dim]
        out = out * how.key_dim**-0.5 if how.skip is None else out + how.skip[:, None] * given
        return out.reshape(rows, -1).to(x.dtype)


def _run(
    state: StateCells,
    shape: tuple[int, ...],
    batch: ForwardBatch,
    advance: Callable[[Tensor, int], Tensor],
) -> None:
    """Takes each sequence's state, of this `shape`, through its rows."""
    assert batch.states
    pages, zeros = batch.states.pages, state.memory.new_zeros(shape)
    within = torch.arange(zeros.numel() // len(state.cells), device=zeros.device)

    def place(start: int) -> tuple[Tensor, Tensor]:
        return pages[start + state.cells[:, :1]], state.cells[:, 1:] + within

    bounds = pairwise(batch.row_starts.tolist())
    for fields, (first, stop) in zip(batch.states.moves.tolist(), bounds, strict=True):
        move = StateMove(*fields)
        value = zeros if move.source == NO_STATE else state.memory[place(move.source)].view(shape)
        for row in range(first, stop + 1):
            for target, rows in ((move.live, move.kept_rows), (move.snapshot, move.snapshot_rows)):
                if target != NO_STATE and rows == row - first:
                    state.memory[place(target)] = value.reshape(len(state.cells), -1)
            if row < stop:
                value = advance(value, row)
