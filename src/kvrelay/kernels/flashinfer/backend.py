"""`Kernels` on Triton, with FlashInfer's attention."""

from collections.abc import Collection

import torch
from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.flashinfer.attention import PlannedAttention
from kvrelay.kernels.flashinfer.latent import FlashInferLatent
from kvrelay.kernels.flashinfer.requirements import (
    HEAD_SIZES,
    check_dtype,
    check_machine,
    check_supported,
)
from kvrelay.kernels.flashinfer.workspace import Workspace
from kvrelay.kernels.interface import AttentionShape
from kvrelay.kernels.latent import LatentShape
from kvrelay.kernels.triton.backend import TritonKernels


class FlashInferKernels(TritonKernels):
    """Never deterministic: how a sequence's KV is split depends on the rest of its step."""

    name = "flashinfer"

    def __init__(
        self, dtype: torch.dtype, device: torch.device, kv_dtype: torch.dtype | None = None
    ) -> None:
        check_dtype(dtype)
        check_machine(device)
        super().__init__(dtype, device, kv_dtype=kv_dtype)
        self._workspace = Workspace(device)
        self._attentions: dict[AttentionShape, PlannedAttention] = {}
        self.latent = FlashInferLatent(self, self._workspace)

    def plan_attention(
        self,
        batch: ForwardBatch,
        host: ForwardBatch,
        shapes: Collection[AttentionShape],
        replayed: bool,
    ) -> None:
        for shape in shapes:
            if isinstance(shape, LatentShape):
                self.latent.plan(batch, host, shape)
                continue
            if shape.dim > max(HEAD_SIZES):
                continue
            if shape not in self._attentions:
                check_supported(self.activation_dtype, shape.dim)
                self._attentions[shape] = PlannedAttention(
                    shape, self.activation_dtype, self.kv_dtype, self._workspace
                )
            if replayed:
                self._attentions[shape].plan_replayed(batch, host)
            else:
                self._attentions[shape].plan_eager(batch, host)

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
        slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        is_chunked: bool = False,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = kv.shape
        # FlashInfer derives its own slopes from a rank's heads, not the model's, and these
        # wrappers have no sinks, no chunks, and no heads as wide as Gemma 4's global ones.
        is_lacking = slopes is not None or sinks is not None or is_chunked or dim > max(HEAD_SIZES)
        if is_lacking or lookahead is not None or batch.first_key or not batch.is_planned:
            options = (scale, window, soft_cap, slopes, sinks, is_chunked, lookahead)
            return super().attention(queries, kv, batch, *options)
        heads = queries.shape[1] // dim
        shape = AttentionShape(heads, kv_heads, dim, page_size, scale, window, soft_cap)
        return self._attentions[shape].run(queries, kv)
