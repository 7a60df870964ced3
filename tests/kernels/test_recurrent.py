"""The recurrent kernels of every back end, against the recurrences in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton

from kvrelay.config.cache_layout import CELL_COLUMNS
from kvrelay.core.step_arrays import NO_STATE, StateMove
from kvrelay.kernels.batch import ForwardBatch, StateBatch
from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.extensions import recurrent_kernels
from kvrelay.kernels.recurrent import Convolution, Recurrence, StateCells
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.kernels.triton.backend import TritonKernels

# No size is a multiple of a vector or a tile.
KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 10, 19
CHANNELS, CELL_CHANNELS, TAPS, ROWS = 60, 20, 4, 11
STATE_PAGES, STATES = 3, 4


@pytest.fixture(params=["reference", "cpu", "triton"])
def kernels(request):
    if request.param == "cpu":
        return CpuKernels(torch.float32)
    on_gpu = request.param == "triton" and not triton.knobs.runtime.interpret
    device = torch.device("cuda" if on_gpu else "cpu")
    return (TritonKernels if request.param == "triton" else ReferenceKernels)(torch.float32, device)


class Case:
    """One layer, and a pool of stale NaN whose pages and cells are in no order."""

    def __init__(self, kernels, kind):
        torch.manual_seed(0)
        self.kernels, self.kind = kernels.extension(recurrent_kernels), kind
        self.device = kernels.device
        if "conv" in kind:
            cells, items = CHANNELS // CELL_CHANNELS, (TAPS - 1) * CELL_CHANNELS
            self.x = torch.randn(ROWS, 3 * CHANNELS)
            bias = torch.randn(CHANNELS) if kind == "conv" else None
            self.how = Convolution(torch.randn(TAPS, CHANNELS), bias)
        else:
            cells, items = HEADS * -(-VALUE_DIM // CELL_COLUMNS), KEY_DIM * CELL_COLUMNS
            self.x = torch.randn(ROWS, 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM + 2 * HEADS)
            skip, limits = (torch.randn(HEADS), (0.1, 1.0)) if kind == "mamba" else (None, (0, 1e9))
            bias = torch.tensor([0.0, -7.0, 1.0, 25.0])
            self.how = Recurrence(
                KEY_HEADS, KEY_DIM, VALUE_DIM, torch.rand(HEADS), bias, skip, limits
            )
        places = torch.randperm(STATE_PAGES * cells)[:cells]
        addresses = torch.stack([places // cells, places % cells * items], dim=1).int()
        memory = torch.full((STATES * STATE_PAGES, cells * items), math.nan)
        self.state = StateCells(memory.to(self.device), addresses.to(self.device))
        self.pages = torch.randperm(STATES * STATE_PAGES).int().to(self.device)

    def run(self, *sequences):
        """Each is its rows of `x` and a move, in which states are numbered."""
        x = torch.cat([rows for rows, _ in sequences]).to(self.device)
        moves = torch.tensor([move for _, move in sequences], dtype=torch.int32)
        moves[:, [0, 1, 3]] = (moves[:, [0, 1, 3]] * STATE_PAGES).clamp(min=NO_STATE)
        starts = torch.tensor([0, *(len(rows) for rows, _ in sequences)]).cumsum(0).int()
        states = StateBatch(self.pages, moves.to(self.device))
        unused = starts[1:]
        batch = ForwardBatch(*[unused] * 3, starts.to(self.device), *[unused] * 3, 0, states=states)
        how = type(self.how)(*(e.to(self.device) if torch.is_tensor(e) else e for e in self.how))
        with np.errstate(all="ignore"):
            if "conv" in self.kind:
                return self.kernels.convolve(x, how, self.state, batch, self.kind != "conv").cpu()
            qkv = x[:, : -2 * HEADS].contiguous()
            return self.kernels.scan(qkv, x, how, self.state, batch).cpu()

    def expected(self):
        x, how = self.x.double(), self.how
        if "conv" in self.kind:
            b, c, inner = x.chunk(3, dim=1)
            inputs = F.pad((b if self.kind == "conv" else b * inner).T, (TAPS - 1, 0))
            sums = F.conv1d(inputs, how.weights.T[:, None].double(), groups=CHANNELS).T
            return F.silu(sums + how.bias) if self.kind == "conv" else c * sums
        q, k, v, betas, steps = x.split([KEY_HEADS * KEY_DIM] * 2 + [HEADS * VALUE_DIM, 4, 4], 1)
        q, k, v = q.view(ROWS, -1, KEY_DIM), k.view(ROWS, -1, KEY_DIM), v.view(ROWS, HEADS, -1)
        steps = F.softplus(steps + how.step_bias).clamp(*how.step_limits)
        out = torch.empty_like(v)
        for head in range(HEADS):
            matrix = torch.zeros(KEY_DIM, VALUE_DIM).double()
            for row in range(ROWS):
                query, key, value = q[row, head // 2], k[row, head // 2], v[row, head]
                matrix *= (-how.rates[head] * steps[row, head]).exp()
                if self.kind == "mamba":
                    matrix += key.outer(steps[row, head] * value)
                    out[row, head] = query @ matrix + how.skip[head] * value
                else:
                    key = key / key.norm()
                    matrix += key.outer(betas[row, head].sigmoid() * (value - key @ matrix))
                    out[row, head] = query / query.norm() @ matrix / KEY_DIM**0.5
        return out.flatten(1)


@pytest.fixture(params=["conv", "gated conv", "delta", "mamba"])
def case(request, kernels):
    return Case(kernels, request.param)


def test_rows_follow_the_recurrence_however_they_are_cut_into_steps(case, kernels):
    x = case.x
    whole = case.run((x, StateMove(NO_STATE, 0, ROWS)))
    torch.testing.assert_close(whole.double(), case.expected(), rtol=1e-4, atol=1e-5)

    # Five rows of which the last two are a rejected draft, with a snapshot after the first.
    drafted = case.run((torch.cat([x[:3], -x[3:5]]), StateMove(NO_STATE, 1, 3, 2, 1)))
    # In one batch: padding, the same sequence, and another that resumes but keeps no row.
    padding, resumed = (x[:1], StateMove()), (x[1:3], StateMove(2, 3, 0))
    batch = case.run(padding, (x[3:4], StateMove(1, 1, 1, 0, 0)), resumed)
    pieces = [drafted[:3], batch[1:2], case.run((x[4:], StateMove(1, 1, ROWS - 4)))]
    exact = {"rtol": 0, "atol": 0} if kernels.name != "reference" else {}
    torch.testing.assert_close(torch.cat(pieces), whole, **exact)
    torch.testing.assert_close(batch[2:], whole[1:3], **exact)
    torch.testing.assert_close(case.run((x[1:3], StateMove(3, 3, 2))), whole[1:3], **exact)
    torch.testing.assert_close(case.run((x[3:5], StateMove(0, 0, 2))), whole[3:5], **exact)


def test_padding_with_no_rows_changes_no_result_and_no_state(case):
    real, padding = (case.x[:3], StateMove(NO_STATE, 1, 2)), (case.x[:1], StateMove())
    expected, memory = case.run(real, padding), case.state.memory.clone()
    case.state.memory.fill_(math.nan)
    actual = case.run(real, padding, *[(case.x[:0], StateMove())] * 2)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close((actual, case.state.memory), (expected, memory), **exact)
