"""FlashInfer's wrappers for one kind of layer.

A plan reads its index arrays on the host, so it is given host tensors: with device tensors it
would wait for the stream. They are pinned, so that it also copies them without waiting. The page
numbers it never reads, and those stay on the device.
"""

from dataclasses import dataclass
from typing import Any

import flashinfer
import torch
from torch import Tensor

from kvrelay.kernels.batch import ForwardBatch
from kvrelay.kernels.flashinfer.workspace import Workspace
from kvrelay.kernels.interface import AttentionShape

LAYOUT = "HND"  # a page is [kv_head, token, dim]
# One compiled module serves prefill and decode, at any group size and with fp8 pools. "fa3" neither
# splits KV nor shares it within a group, which the decode rows of a mixed step need.
KERNELS = "fa2"
BLOCKS_PER_MULTIPROCESSOR = 2
LARGEST_QUERY_TILE = 128


@dataclass(frozen=True, slots=True)
class _GraphWrapper:
    wrapper: Any
    last_page_lengths: Tensor


class PlannedAttention:
    """Eager steps go through the prefill wrapper; each graph size has a decode wrapper."""

    def __init__(
        self, shape: AttentionShape, dtype: torch.dtype, kv_dtype: torch.dtype, workspace: Workspace
    ) -> None:
        self._shape = shape
        self._workspace = workspace
        self._schedule = workspace.new_schedule()
        self._sizes = shape.heads, shape.kv_heads, shape.dim, shape.page_size
        self._options = {
            "sm_scale": shape.scale,
            "window_left": shape.window - 1 if shape.window else -1,  # not counting the row itself
            "logits_soft_cap": shape.soft_cap,
            "q_data_type": dtype,
            "kv_data_type": kv_dtype,
        }
        partials = workspace.partials(_max_eager_partials(shape, workspace.device))
        self._eager = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            partials, LAYOUT, backend=KERNELS
        )
        self._eager.reset_workspace_buffer(partials, self._schedule)
        self._replayed: dict[tuple[int, ...], _GraphWrapper] = {}
        self._planned = self._eager

    def plan_eager(self, batch: ForwardBatch, host: ForwardBatch) -> None:
        with self._workspace.staging(self._eager):
            self._eager.plan(
                host.row_starts.pin_memory(),
                *self._page_table(batch, host),
                *self._sizes,
                causal=True,
                seq_lens=host.kv_lengths.pin_memory(),
                max_token_per_sequence=host.max_rows,
                **self._options,
            )
        self._planned = self._eager

    def plan_replayed(self, batch: ForwardBatch, host: ForwardBatch) -> None:
        # A wrapper is bound to one number of rows, and to the buffers that it was made with.
        key = len(host.kv_lengths), batch.page_starts.data_ptr(), batch.pages.data_ptr()
        if key not in self._replayed:
            self._replayed[key] = self._new_replayed(batch, host)
        replayed = self._replayed[key]
        page_starts, pages, last_page_lengths = self._page_table(batch, host)
        # Unlike `plan`, this neither loops over the rows in Python nor fills the wrapper's
        # buffers. The other two are the step's own.
        replayed.last_page_lengths.copy_(last_page_lengths, non_blocking=True)
        with self._workspace.staging(replayed.wrapper):
            flashinfer.fast_decode_plan(
                replayed.wrapper,
                page_starts,
                pages,
                last_page_lengths,
                *self._sizes,
                **self._options,
            )
        self._planned = replayed.wrapper

    def run(self, queries: Tensor, kv: Tensor) -> Tensor:
        """Keys and values are read in place: the kernel takes their strides, with 64-bit offsets.

        It loads nothing past a sequence's length, and gives zeros for a sequence of no pages.
        """
        heads = queries.unflatten(1, (self._shape.heads, self._shape.dim))
        output = torch.empty_like(heads)
        self._planned.run(heads, kv.unbind(2), out=output)
        return output.flatten(1)

    def _page_table(self, batch: ForwardBatch, host: ForwardBatch) -> tuple[Tensor, Tensor, Tensor]:
        last_page_lengths = (host.kv_lengths - 1) % self._shape.page_size + 1
        pages = batch.pages[: len(host.pages)]
        return host.page_starts.pin_memory(), pages, last_page_lengths.pin_memory()

    def _new_replayed(self, batch: ForwardBatch, host: ForwardBatch) -> _GraphWrapper:
        last_page_lengths = torch.empty_like(batch.kv_lengths)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace.partials(0),
            LAYOUT,
            use_cuda_graph=True,
            use_tensor_cores=True,  # the plain decode kernel has groups of 1, 2, 3, 4, 6 and 8 only
            paged_kv_indptr_buffer=batch.page_starts,
            paged_kv_indices_buffer=batch.pages,
            paged_kv_last_page_len_buffer=last_page_lengths,
            backend=KERNELS,
        )
        step = (*self._page_table(batch, host), *self._sizes)
        # Under a graph this depends on the number of rows, and not on their lengths.
        partial_bytes, _ = wrapper.workspace_size(*step, **self._options)
        wrapper.reset_workspace_buffer(self._workspace.partials(partial_bytes), self._schedule)
        with self._workspace.staging(wrapper):
            wrapper.plan(*step, **self._options)  # loads the module for `fast_decode_plan`
        return _GraphWrapper(wrapper, last_page_lengths)


def _max_eager_partials(shape: AttentionShape, device: torch.device) -> int:
    """An eager plan splits KV only until the GPU is full, so one size fits every step.

    The recommended 128 MiB is too small for a group of 8 on an H100.
    """
    multiprocessors: int = torch.cuda.get_device_properties(device).multi_processor_count
    tiles = BLOCKS_PER_MULTIPROCESSOR * multiprocessors // shape.kv_heads
    floats = shape.dim + 1  # an output and its logsumexp
    return tiles * LARGEST_QUERY_TILE * shape.heads * floats * torch.float32.itemsize
