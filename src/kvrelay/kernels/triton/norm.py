"""The residual addition and RMSNorm, in one pass over each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_WARP = 512  # two 16-byte loads a thread at 16 bits


def add_norm(residual: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    padded_width = triton.next_power_of_2(width)
    normed = torch.empty_like(residual)
    _add_norm[(rows,)](
        residual,
        update,
        gain,
        normed,
        eps,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        num_warps=min(max(padded_width // _ELEMENTS_PER_WARP, 1), 16),
    )
    return normed


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED_WIDTH)
    inside = column < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(residual + offsets, inside, other=0.0)
    if update is not None:
        added = tl.load(update + offsets, inside, other=0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, inside)
    x = x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, axis=0) / WIDTH + eps)
    tl.store(normed + offsets, x * inverse_rms * tl.load(gain + column, inside), inside)
