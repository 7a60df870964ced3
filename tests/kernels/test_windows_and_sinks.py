"""Windows, chunks and sinks, over page tables from which the pages behind a window are gone."""

from dataclasses import replace

import pytest
import torch

from kvrelay.kernels.cpu.backend import CpuKernels
from kvrelay.kernels.reference.backend import ReferenceKernels
from kvrelay.kernels.triton.backend import TritonKernels
from tests.kernels.triton.steps import Shape, Span, assert_close, make_batch, make_pool

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE, WINDOW = Shape(heads=4, kv_heads=2, dim=16, page_size=8), 21
# Rows across the edge of a chunk, a row that starts a chunk, one that ends one, and padding.
EXTENTS = [(78, 90), (42, 43), (62, 63), (0, 0)]
BACKENDS = {
    "reference": lambda: ReferenceKernels(torch.float32, DEVICE),
    "cpu": lambda: CpuKernels(torch.float32),
    "triton": lambda: TritonKernels(torch.float32, DEVICE),
}


def first_seen(position, is_chunked):
    return position - position % WINDOW if is_chunked else max(0, position + 1 - WINDOW)


def one_row(query, kv, table, position, sinks, is_chunked):
    seen = range(first_seen(position, is_chunked), position + 1)
    entries = [kv[table[at // SHAPE.page_size], :, :, at % SHAPE.page_size] for at in seen]
    keys, values = torch.stack(entries).repeat_interleave(2, dim=1).unbind(2)
    weights = (keys * query.view(SHAPE.heads, -1)).sum(-1).mul(0.3).exp()
    return ((weights / (weights.sum(0) + sinks.exp()))[..., None] * values).sum(0).flatten()


@pytest.mark.parametrize("is_chunked", [False, True], ids=["sliding", "chunked"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_reads_only_the_pages_that_its_rows_see(backend, is_chunked):
    torch.manual_seed(0)
    kernels, size = BACKENDS[backend](), SHAPE.page_size
    pool = make_pool(SHAPE, [end for _, end in EXTENTS], torch.float32, torch.device("cpu"))
    spans = [Span(table, *extent) for table, extent in zip(pool.tables, EXTENTS, strict=True)]
    pages, starts = [], []
    for span in spans:
        released = first_seen(span.start, is_chunked) // size
        starts.append(len(pages) - released)
        pages += [*span.pages[released:], 0]  # a page of NaN lies before the next table
    pages, starts = (torch.tensor(x, device=kernels.device).int() for x in (pages, [*starts, 0]))
    batch = replace(make_batch(spans, size, kernels.device), pages=pages, page_starts=starts)
    queries, sinks = torch.randn(len(batch.slots), 64), torch.tensor([-3.0, 1.0, 3.0, 30.0])

    rows = [(span.pages, at) for span in spans for at in range(span.start, span.end)]
    expected = torch.zeros_like(queries)
    for index, row in enumerate(rows):
        expected[index] = one_row(queries[index], pool.kv, *row, sinks, is_chunked)
    kv = pool.kv.to(kernels.device, copy=True)
    if kernels.kv_layout == "keys-dim-major":
        kv[:, :, 0] = (
            kv[:, :, 0].mT.clone(memory_format=torch.contiguous_format).view_as(kv[:, :, 0])
        )
    queries, sinks = queries.to(kernels.device), sinks.to(kernels.device)
    actual = kernels.attention(queries, kv, batch, 0.3, WINDOW, sinks=sinks, is_chunked=is_chunked)
    assert_close(actual.cpu(), expected)
