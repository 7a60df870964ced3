"""A tower's linear layers and attention, in pieces of a fixed shape for the threads to share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvrelay.models.vision.threads import spread

ATTENTION = "kvrelay_tower"
_PIECE_ROWS = 512
_PIECE_HEADS = 2


class PiecedLinear(nn.Module):
    """Its result has its weight's type, which may be narrower than its input's."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        def multiply(rows: Tensor) -> Tensor:
            return F.linear(rows.to(self.weight.dtype), self.weight, self.bias)

        rows = x.reshape(-1, x.shape[-1])
        pieces = rows.tensor_split(-(-len(rows) // _PIECE_ROWS) if x.is_cpu else 1)
        return _joined(spread(multiply, pieces), 0).view(*x.shape[:-1], -1)


def register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Bidirectional, over `[batch, head, token, dim]`, with one mask for all heads."""
    mask, heads = attention_mask, query.shape[1]
    if mask is not None and mask.is_floating_point():
        mask = mask.clamp(min=torch.finfo(value.dtype).min).to(value.dtype)

    def attend(first: int) -> Tensor:
        qkv = (each[:, first : first + step].to(value.dtype) for each in (query, key, value))
        return F.scaled_dot_product_attention(*qkv, attn_mask=mask, scale=scaling).transpose(1, 2)

    step = _PIECE_HEADS if query.is_cpu else heads
    return _joined(spread(attend, range(0, heads, step)), 2).contiguous(), None


def _joined(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
