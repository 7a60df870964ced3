"""Hands latent attention to latent_rows.c and latent_attention.c."""

from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.cpu.backend import CpuKernels, describe
from kvrelay.kernels.cpu.experts import PackedStack
from kvrelay.kernels.cpu.library import declare
from kvrelay.kernels.latent import Compression, LatentKernels, latent_sizes

_ARGUMENT_COUNTS = {
    "per_head_linear": (3, 3, 0),
    "store_latents": (8, 5, 1),
    "latent_attention": (9, 5, 1),
}


class CpuLatent(LatentKernels[PackedStack]):
    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._c = kernels.library
        declare(self._c, _ARGUMENT_COUNTS)

    def per_head(self, x: Tensor, stack: PackedStack) -> Tensor:
        (rows, width), heads = x.shape, len(stack.weights)
        y = self._kernels.empty(rows, heads * stack.weights[0].outputs)
        sizes = (rows, heads, width // heads)
        self._kernels.call(self._c.per_head_linear, y, x, stack.described, *sizes)
        return y

    def rotate_and_store(
        self, queries: Tensor, compressed: Tensor, how: Compression, kv: Tensor, batch: ForwardBatch
    ) -> Tensor:
        rows, width = queries.shape
        rotated = self._kernels.empty(rows, how.heads * how.rotary.shape[1])
        self._kernels.call(
            self._c.store_latents,
            rotated,
            queries,
            compressed,
            how.gain,
            how.rotary,
            describe(kv),
            batch.positions,
            batch.slots,
            rows,
            how.heads,
            width // how.heads,
            len(how.gain),
            how.interleaved,
            how.eps,
        )
        return rotated

    def attention(
        self, absorbed: Tensor, rotated: Tensor, kv: Tensor, batch: ForwardBatch, scale: float
    ) -> Tensor:
        out = self._kernels.empty(*absorbed.shape)
        self._kernels.call(
            self._c.latent_attention,
            out,
            absorbed,
            rotated,
            describe(kv),
            batch.row_starts,
            batch.kv_lengths,
            batch.page_starts,
            batch.pages,
            batch.selected,
            0 if batch.selected is None else batch.selected.shape[1],
            len(batch.kv_lengths),
            *latent_sizes(absorbed, rotated, kv),
            batch.first_key,
            scale,
        )
        return out
