"""The indexer of sparse attention in plain torch: the oracle for the other back ends."""

import torch
from torch import Tensor

from kvrelay.core.step_arrays import NO_SLOT
from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.indexer import IndexerKernels


class ReferenceIndexer(IndexerKernels):
    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, rotary: Tensor, cache: Tensor, batch: ForwardBatch
    ) -> None:
        (page_size, dim), width = cache.shape[3:], rotary.shape[1]
        x = torch.cat([queries, keys], dim=1).float().unflatten(1, (-1, dim))
        first, second = x[..., :width].chunk(2, dim=-1)
        cos, sin = rotary[batch.positions].unsqueeze(1).chunk(2, dim=-1)
        x[..., :width] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        queries.copy_(x[:, :-1].flatten(1))
        live, largest = batch.slots != NO_SLOT, torch.finfo(cache.dtype).max
        slots, entries = batch.slots[live].long(), x[live, -1].clamp(-largest, largest)
        cache[slots // page_size, 0, 0, slots % page_size] = entries.to(cache.dtype)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        top_k: int,
        longest: int,
    ) -> Tensor:
        page_size, dim = cache.shape[3:]
        selected = batch.slots.new_full((len(queries), top_k), NO_SLOT)
        row_starts, page_starts = batch.row_starts.tolist(), batch.page_starts.tolist()
        for index, length in enumerate(batch.kv_lengths.tolist()):
            tokens = torch.arange(length, device=cache.device)[batch.first_key :]
            pages = batch.pages[page_starts[index] + tokens // page_size]
            keys = cache[pages, 0, 0, tokens % page_size].float()
            slots = pages * page_size + tokens % page_size
            for row in range(row_starts[index], row_starts[index + 1]):
                seen = keys[: len(keys) - (row_starts[index + 1] - 1 - row)]
                scores = weights[row].float() @ (queries[row].float().view(-1, dim) @ seen.T).relu()
                best = scores.argsort(descending=True, stable=True)[:top_k].sort().values
                selected[row, : len(best)] = slots[best]
        return selected
