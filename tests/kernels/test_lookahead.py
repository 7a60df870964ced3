"""Attention that goes both ways within an image, against a plain sum for each row."""

import pytest
import torch

from kvrelay.kernels.triton.backend import TritonKernels
from tests.kernels.test_windows_and_sinks import BACKENDS, DEVICE, SHAPE
from tests.kernels.triton.steps import Span, assert_close, make_batch, make_pool

# The first sequence begins inside an image, and has a second that spans tiles and blocks of keys.
EXTENTS, IMAGES = [(20, 75), (9, 10)], [range(12, 26), range(29, 70)]
KERNELS = BACKENDS | {"invariant": lambda: TritonKernels(torch.float32, DEVICE, deterministic=True)}


@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("invariant", marks=pytest.mark.slow)])
def test_a_row_sees_the_rest_of_its_image_and_its_own_window(backend, window):
    torch.manual_seed(0)
    kernels, size = KERNELS[backend](), SHAPE.page_size
    pool = make_pool(SHAPE, [end for _, end in EXTENTS], torch.float32, torch.device("cpu"))
    spans = [Span(table, *extent) for table, extent in zip(pool.tables, EXTENTS, strict=True)]
    rows = [(span.pages, at) for span in spans for at in range(span.start, span.end)]
    queries, expected, lookahead = torch.randn(len(rows), 64), [], []
    for query, (table, position) in zip(queries, rows, strict=True):
        last = next((image[-1] for image in IMAGES if position in image), position)
        seen = range(max(0, position + 1 - window) if window else 0, last + 1)
        entries = torch.stack([pool.kv[table[at // size], :, :, at % size] for at in seen])
        keys, values = entries.repeat_interleave(2, dim=1).unbind(2)
        weights = (keys * query.view(SHAPE.heads, -1)).sum(-1).mul(0.3).softmax(0)
        expected.append((weights[..., None] * values).sum(0).flatten())
        lookahead.append(last - position)

    kv = pool.kv.to(kernels.device, copy=True)
    if kernels.kv_layout == "keys-dim-major":
        keys = kv[:, :, 0]
        keys.copy_(keys.mT.clone(memory_format=torch.contiguous_format).view_as(keys))
    batch, later = make_batch(spans, size, kernels.device), torch.tensor(lookahead).int()
    queries, later = queries.to(kernels.device), later.to(kernels.device)
    actual = kernels.attention(queries, kv, batch, 0.3, window, lookahead=later)
    assert_close(actual.cpu(), torch.stack(expected))
