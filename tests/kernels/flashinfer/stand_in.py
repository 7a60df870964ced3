"""A GPU's worth of FlashInfer on the CPU: its own Python code runs, over a stand-in module.

Attention is computed from the arguments alone, as FlashInfer's documentation describes them. The
split of KV, and so the scratch memory that it asks for, is the largest that its planner allows.
"""

import contextlib
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import flashinfer.decode
import flashinfer.prefill
import torch
from flashinfer.utils import MaskMode, PosEncodingMode, TensorLayout

from kvrelay.kernels.flashinfer import backend

MULTIPROCESSORS = 132


class Stream:
    """Runs work at once, but for the time that it is `held`."""

    def __init__(self):
        self.held = False
        self.launched = []  # what a CUDA graph would record: kernels, with their arguments
        self._queue = deque()

    def submit(self, work):
        self._queue.append(work)
        if not self.held:
            self.release()

    def release(self):
        self.held = False
        while self._queue:
            self._queue.popleft()()

    def launch(self, kernel):
        self.launched[:] = [kernel]
        self.submit(kernel)


class Event:
    """It has no `synchronize`: planning must not wait."""

    def __init__(self, stream):
        self._stream = stream
        self._reached = True

    def record(self):
        self._reached = False
        self._stream.submit(lambda: setattr(self, "_reached", True))

    def query(self):
        return self._reached


@dataclass
class Module:
    """What FlashInfer compiles for one configuration."""

    stream: Stream
    kernels: str
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype
    index_dtype: torch.dtype
    key_dim: int
    value_dim: int
    position_encoding: int
    windowed: bool
    capped: bool
    half_sums: bool

    ragged_run = None

    def build_and_load(self):
        assert self.kernels == "fa2"
        assert self.q_dtype == self.out_dtype and self.q_dtype in (torch.float16, torch.bfloat16)
        assert self.index_dtype == torch.int32
        assert self.key_dim == self.value_dim and self.key_dim in (64, 128, 256)
        assert self.position_encoding == PosEncodingMode.NONE.value and not self.half_sums
        return self

    def workspace_size(self, _device, *step):
        _, _, _, rows, sequences, heads, kv_heads, _, graphed, dim, *_ = step
        tiles, tile_rows = 2 * MULTIPROCESSORS // kv_heads, 128
        if graphed:
            group = heads // kv_heads
            tile_rows = 16 if group <= 16 else 64
            tiles = max(tiles, -(-rows * group // tile_rows) + sequences - 1)
        return heads * tiles * tile_rows * (dim + 1) * 4, 0

    def plan(self, partials, schedule, pinned, *step):
        row_starts, page_starts, _, rows, sequences, heads, kv_heads, *_ = step
        window_left = step[12]
        assert row_starts.is_cpu and page_starts.is_cpu and pinned.is_cpu
        assert row_starts.dtype == page_starts.dtype == torch.int32
        assert len(row_starts) == len(page_starts) == sequences + 1 and row_starts[-1] == rows
        assert heads % kv_heads == 0
        assert partials.nbytes >= self.workspace_size(partials, *step)[0], "workspace overflow"
        assert pinned.nbytes >= schedule.nbytes

        written = _schedule(row_starts, page_starts, window_left)
        pinned[: len(written)] = written

        def copy():
            assert pinned[: len(written)].equal(written), "a later plan overwrote this one"
            schedule[: len(written)].copy_(written, non_blocking=True)

        self.stream.submit(copy)
        return [rows, sequences]

    def paged_run(self, _partials, schedule, planned, queries, keys, values, *arguments):
        row_starts, page_starts, pages, last_page_lengths, output, _, mask, layout = arguments[:8]
        window_left, soft_cap, scale = arguments[8], arguments[18], arguments[19]
        assert planned == [len(queries), len(last_page_lengths)]
        assert (queries.dtype, output.dtype) == (self.q_dtype, self.out_dtype)
        assert keys.dtype == values.dtype == self.kv_dtype
        assert output.is_contiguous() and output.shape == queries.shape
        for tensor in (queries, keys, values):
            assert tensor.shape[-1] == self.key_dim and tensor.stride(-1) == 1
        for indices in (row_starts, page_starts, pages, last_page_lengths):
            assert indices.dtype == torch.int32 and indices.is_contiguous()
        assert (self.windowed, self.capped) == (window_left >= 0, soft_cap > 0)
        if layout == TensorLayout.HND.value:
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        page_size = keys.shape[1]

        def kernel():
            expected = _schedule(row_starts, page_starts, window_left)
            assert schedule[: len(expected)].equal(expected), "the plan is of another step"
            for index, last_page_length in enumerate(last_page_lengths.tolist()):
                assert 1 <= last_page_length <= page_size
                rows = slice(row_starts[index], row_starts[index + 1])
                table = pages[page_starts[index] : page_starts[index + 1]]
                length = max(0, (len(table) - 1) * page_size + last_page_length)
                own = [cache[table].float().flatten(0, 1)[:length] for cache in (keys, values)]
                causal = MaskMode(mask) == MaskMode.CAUSAL
                output[rows] = _attend(queries[rows], *own, causal, window_left, soft_cap, scale)

        self.stream.launch(kernel)


def _schedule(row_starts, page_starts, window_left):
    window = torch.tensor([window_left], dtype=torch.int32)
    return torch.cat([row_starts, page_starts, window]).view(torch.uint8)


def _attend(queries, keys, values, causal, window_left, soft_cap, scale):
    """All are `[token, head, dim]`, and the queries are the last tokens."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (cache.repeat_interleave(group, dim=1) for cache in (keys, values))
    scores = scale * torch.einsum("qhd,khd->hqk", queries.float(), keys)
    if soft_cap > 0:
        scores = soft_cap * (scores / soft_cap).tanh()
    seen = torch.ones(len(queries), len(keys), dtype=torch.bool)
    earlier = len(keys) - len(queries)
    if causal:
        seen = seen.tril(earlier)
    if window_left >= 0:
        seen = seen.triu(earlier - window_left)
    return torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), values)


def install(monkeypatch):
    """Replace the compiler and the parts of torch that need CUDA. Returns the one stream."""
    stream = Stream()
    empty = torch.empty
    properties = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)

    def pin_memory(tensor):
        pinned = tensor.clone()
        pinned.is_pinned = lambda: True
        return pinned

    def compile_module(*configuration):
        return Module(stream, *configuration)

    uncached = flashinfer.prefill.get_batch_prefill_module.__wrapped__
    for module in (flashinfer.prefill, flashinfer.decode):
        monkeypatch.setattr(module, "get_batch_prefill_module", uncached)
    monkeypatch.setattr(flashinfer.prefill, "gen_batch_prefill_module", compile_module)
    monkeypatch.setattr(backend, "check_machine", lambda device: None)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **to: empty(*size, **to))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.cuda, "Event", lambda: Event(stream))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    return stream
