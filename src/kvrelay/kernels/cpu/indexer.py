"""Hands the indexer of sparse attention to indexer.c."""

import torch
from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.cpu.backend import CpuKernels, describe
from kvrelay.kernels.cpu.library import declare
from kvrelay.kernels.indexer import IndexerKernels

_ARGUMENT_COUNTS = {"store_index_keys": (6, 3, 0), "select_tokens": (8, 4, 0)}


class CpuIndexer(IndexerKernels):
    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._c = kernels.library
        declare(self._c, _ARGUMENT_COUNTS)

    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, rotary: Tensor, cache: Tensor, batch: ForwardBatch
    ) -> None:
        pointers = (queries, keys, rotary, describe(cache), batch.positions, batch.slots)
        sizes = (len(keys), queries.shape[1] // keys.shape[1], rotary.shape[1])
        self._kernels.call(self._c.store_index_keys, *pointers, *sizes)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        top_k: int,
        longest: int,
    ) -> Tensor:
        slots = self._kernels.empty(len(queries), top_k).view(torch.int32)
        tables = (batch.row_starts, batch.kv_lengths, batch.page_starts, batch.pages)
        pointers = (slots, queries, weights, describe(cache), *tables)
        self._kernels.call(self._c.select_tokens, *pointers, *weights.shape, top_k, batch.first_key)
        return slots
