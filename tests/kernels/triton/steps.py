"""Pools and ragged steps to run the kernels on. `make gpu-check` uses them too."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.core.step_arrays import NO_SLOT
from kvrelay.kernels.batch import ForwardBatch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_close(actual: Tensor, expected: Tensor) -> None:
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    page_size: int

    def __str__(self) -> str:
        return f"{self.heads}over{self.kv_heads}x{self.dim}-page{self.page_size}"


class Span(NamedTuple):
    """A sequence's part in a step: its tokens from `start` up to `end`."""

    pages: list[int]
    start: int
    end: int


PADDING = Span([], 0, 0)


def make_batch(spans: Sequence[Span], page_size: int, device: torch.device) -> ForwardBatch:
    positions: list[int] = []
    slots: list[int] = []
    rows = []
    for pages, start, end in spans:
        live = range(start, end)
        positions += live or [0]
        slots += [pages[at // page_size] * page_size + at % page_size for at in live] or [NO_SLOT]
        rows.append(len(live) or 1)
    tables = [span.pages[: -(-span.end // page_size)] for span in spans]

    def tensor(numbers: Iterable[int]) -> Tensor:
        return torch.tensor(list(numbers), dtype=torch.int32, device=device)

    return ForwardBatch(
        tokens=tensor([0] * len(slots)),
        positions=tensor(positions),
        slots=tensor(slots),
        row_starts=tensor(accumulate(rows, initial=0)),
        kv_lengths=tensor(span.end for span in spans),
        page_starts=tensor(accumulate(map(len, tables), initial=0)),
        pages=tensor(page for table in tables for page in table),
        max_rows=max(rows),
    )


@dataclass
class Pool:
    """Three layers of NaN, but for random KV in the middle layer of each sequence's tokens."""

    layers: Tensor
    tables: list[list[int]]

    @property
    def kv(self) -> Tensor:
        return self.layers[:, :, 1]


def make_pool(shape: Shape, lengths: list[int], dtype: torch.dtype, device: torch.device) -> Pool:
    _, kv_heads, dim, page_size = shape
    counts = [-(-length // page_size) for length in lengths]
    # Page 0 stays NaN: it is where a masked page number points.
    tables = [table.tolist() for table in (torch.randperm(sum(counts)) + 1).split(counts)]
    layers = torch.full((sum(counts) + 1, kv_heads, 3, 2, page_size, dim), torch.nan)
    for table, length in zip(tables, lengths, strict=True):
        at = torch.arange(length)
        pages = torch.tensor(table, dtype=torch.int64)[at // page_size]
        layers[pages, :, 1, :, at % page_size] = torch.randn(length, kv_heads, 2, dim)
    return Pool(layers.to(device, dtype), tables)


def make_step(
    shape: Shape, extents: Sequence[tuple[int, int]], kv_dtype: torch.dtype, device: torch.device
) -> tuple[Pool, ForwardBatch]:
    """A pool, and a batch with a sequence for each `(start, end)`; `(0, 0)` is padding."""
    pool = make_pool(shape, [end for _, end in extents], kv_dtype, device)
    spans = [Span(table, *extent) for table, extent in zip(pool.tables, extents, strict=True)]
    return pool, make_batch(spans, shape.page_size, device)


def random_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(rows, width).to(device, dtype)


def random_rotary(positions: int, dim: int, device: torch.device) -> Tensor:
    angles = torch.rand(positions, dim // 2) * 2 * torch.pi
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
