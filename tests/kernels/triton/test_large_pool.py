import pytest
import torch

from kvrelay.kernels.triton.backend import TritonKernels
from tests.kernels.triton.steps import Span, assert_close, make_batch, random_rotary, random_rows


@pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "invariant"])
def test_offsets_past_two_to_the_31(half, device, reference, deterministic):
    """The pool is 4 GiB of address space, of which a CPU commits only the pages written here."""
    heads, kv_heads, layers, page_size, dim = 4, 2, 32, 16, 128
    pages = 2**31 // (kv_heads * layers * 2 * page_size * dim) + 2
    pool = torch.empty(pages, kv_heads, layers, 2, page_size, dim, dtype=half, device=device)
    kv = pool[:, :, -1]
    assert (pages - 2) * kv.stride(0) >= 2**31
    small_kv = torch.zeros(3, *kv.shape[1:], dtype=half, device=device)
    tables = [pages - 1, 0, pages - 2], [0, 1, 2]
    rotary = random_rotary(40, dim, device)
    kernels = TritonKernels(half, device, deterministic)

    for start, end in [(0, 39), (39, 40)]:
        batch, small_batch = (make_batch([Span(t, start, end)], page_size, device) for t in tables)
        qkv = random_rows(end - start, (heads + 2 * kv_heads) * dim, half, device)
        queries = kernels.rotate_and_store(qkv, rotary, kv, batch)
        reference.rotate_and_store(qkv, rotary, small_kv, small_batch)
        assert_close(
            kernels.attention(queries, kv, batch, 0.1, None),
            reference.attention(queries.float(), small_kv, small_batch, 0.1, None),
        )
    assert_close(kv[pages - 1], small_kv[0])
