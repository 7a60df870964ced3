"""Latent attention in plain torch: the oracle for the other back ends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.core.step_arrays import NO_SLOT
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.latent import Compression, LatentKernels, latent_sizes
from kvrelay.kernels.reference.backend import DenseWeight
from kvrelay.kernels.stack import WeightList


class ReferenceLatent(LatentKernels[WeightList[DenseWeight]]):
    def per_head(self, x: Tensor, stack: WeightList[DenseWeight]) -> Tensor:
        matrices = [weight.matrix for weight in stack.weights]
        heads = zip(x.chunk(len(matrices), dim=1), matrices, strict=True)
        return torch.cat([head[:, : each.shape[1]] @ each.T for head, each in heads], dim=1)

    def rotate_and_store(
        self, queries: Tensor, compressed: Tensor, how: Compression, kv: Tensor, batch: ForwardBatch
    ) -> Tensor:
        rank, width, page_size = len(how.gain), how.rotary.shape[1], kv.shape[3]
        ends = queries.unflatten(1, (how.heads, -1))[:, :, -width:]
        x = torch.cat([ends, compressed[:, None, rank:]], dim=1).float()
        first, second = (x[..., 0::2], x[..., 1::2]) if how.interleaved else x.chunk(2, dim=-1)
        cos, sin = how.rotary[batch.positions].unsqueeze(1).chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        latents = F.rms_norm(compressed[:, :rank].float(), (rank,), how.gain, how.eps)
        largest = torch.finfo(kv.dtype).max
        entries = torch.cat([latents, rotated[:, -1]], dim=1).clamp(-largest, largest)
        live = batch.slots != NO_SLOT
        slots = batch.slots[live].long()
        kv[slots // page_size, 0, 0, slots % page_size] = entries[live].to(kv.dtype)
        return rotated[:, :-1].flatten(1).to(queries.dtype)

    def attention(
        self, absorbed: Tensor, rotated: Tensor, kv: Tensor, batch: ForwardBatch, scale: float
    ) -> Tensor:
        heads, rank = latent_sizes(absorbed, rotated, kv)
        queries = torch.cat([x.unflatten(1, (heads, -1)) for x in (absorbed, rotated)], dim=2)
        output = torch.zeros_like(absorbed)
        row_starts, page_starts = batch.row_starts.tolist(), batch.page_starts.tolist()
        for index, length in enumerate(batch.kv_lengths.tolist()):
            if length == 0:
                continue
            rows = slice(row_starts[index], row_starts[index + 1])
            pages = batch.pages[page_starts[index] :][: -(-length // kv.shape[3])]
            entries = kv[pages].float().flatten(0, 3)[:length]
            scores = torch.einsum("rhd,td->hrt", queries[rows].float(), entries) * scale
            token = torch.arange(length, device=kv.device)
            own = token[length - scores.shape[1] :, None]
            is_hidden = (token > own) | (token < batch.first_key)
            if batch.selected is not None:
                slots = pages[token // kv.shape[3]] * kv.shape[3] + token % kv.shape[3]
                is_hidden = (slots[:, None] != batch.selected[rows, None]).all(dim=2)
            weights = scores.masked_fill(is_hidden, -torch.inf).softmax(dim=-1)
            output[rows] = torch.einsum("hrt,td->rhd", weights, entries[:, :rank]).flatten(1)
        return output
