"""The gated activation of a feed-forward block."""

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024  # one 16-byte load a thread at 16 bits


def gated_activation(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    _gated_silu[(rows, triton.cdiv(width, _COLUMNS))](
        gate_up, output, WIDTH=width, COLUMNS=_COLUMNS, num_warps=4
    )
    return output


@triton.jit
def _gated_silu(
    gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    gates = gate_up + row * 2 * WIDTH + column
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)
