"""An encoder's linear layers and attention, in pieces of a fixed shape for the threads to share."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvrelay.models.vision.encoders.base import spread

ATTENTION = "kvrelay_encoder"
_PIECE_ROWS = 256


class ThreadedLinear(nn.Module):
    """Its result has its weight's type, which may be narrower than its input's."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        def multiply(rows: Tensor) -> Tensor:
            return _linear(rows.to(self.weight.dtype), self.weight, self.bias)

        rows = x.reshape(-1, x.shape[-1])
        pieces = _pieces(rows) if x.is_cpu else [rows]
        return _joined(spread(multiply, pieces)).view(*x.shape[:-1], -1)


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
    mask, dtype, (batch, heads, tokens, dim) = attention_mask, value.dtype, query.shape
    if mask is not None and mask.is_floating_point() and mask.dtype != dtype:
        mask = mask.to(dtype).clamp_(min=torch.finfo(dtype).min)

    def by_torch(some: slice) -> Tensor:
        q, k, v = (each[:, some].to(dtype) for each in (query, key, value))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scaling)
        return attended.transpose(1, 2)

    def by_matmuls(at: tuple[int, int]) -> Tensor:
        queries = query[at].float() * (scaling or dim**-0.5)
        keys, values = key[at].float().contiguous(), value[at].T.float().contiguous()
        weights = (_linear(rows, keys).softmax(-1) for rows in _pieces(queries))
        return _joined([_linear(each, values) for each in weights]).to(dtype)

    if not query.is_cpu or tokens <= _PIECE_ROWS:
        return by_torch(slice(None)).contiguous(), None
    if mask is None and _matmuls_attend_faster(dtype):
        results = spread(by_matmuls, list(itertools.product(range(batch), range(heads))))
        by_token = torch.stack(results, 1).unflatten(1, (batch, heads))
        return by_token.transpose(0, 1).contiguous(), None
    return torch.cat(spread(by_torch, [slice(at, at + 1) for at in range(heads)]), 2), None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Torch would give float32 to MKL, which has half of oneDNN's speed on AMD's cores."""
    if not (x.is_cpu and _has_onednn()):
        return F.linear(x, weight, bias)
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return y


@functools.cache
def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _matmuls_attend_faster(dtype: torch.dtype) -> bool:
    """Torch's own attention uses MKL too, unless the CPU has tiles for bfloat16."""
    return _has_onednn() and not (dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())


def _pieces(rows: Tensor) -> list[Tensor]:
    return list(rows.tensor_split(-(-len(rows) // _PIECE_ROWS)))


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
