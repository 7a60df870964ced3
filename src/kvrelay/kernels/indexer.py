"""What a back end provides for the indexer of DeepSeek's sparse attention (DSA).

It has a cache of its own, with one small key for each token: `[page, 1, 1, token, dim]`.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch


class IndexerKernels(ABC):
    @abstractmethod
    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, rotary: Tensor, cache: Tensor, batch: ForwardBatch
    ) -> None:
        """Rotate each head of `queries` in place, and write the rotated `keys` to their slots.

        `rotary` is as for `Kernels.rotate_and_store`.
        """

    @abstractmethod
    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: ForwardBatch,
        top_k: int,
        longest: int,
    ) -> Tensor:
        """Int32 `[rows, top_k]`: the slots of each row's best tokens, in order, then `NO_SLOT`.

        A token scores the sum, over heads, of weight * relu(query . key). Ties go to the earlier
        one. Those before `batch.first_key` are never kept. No sequence is longer than `longest`.
        """
