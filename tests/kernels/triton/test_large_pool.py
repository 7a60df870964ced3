import pytest
import torch

from kvrelay.kernels.triton.backend import TritonKernels
from tests.kernels.triton.steps import Span, assert_close, make_batch, random_rotary, random_rows


@pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "invariant"])
def test_offsets_past_32_bits(half, device, reference, deterministic):
    """The pool is 4 GiB of address space, of which a CPU commits only the pages written here."""
    heads, kv_heads, layers, page_size, dim = 4, 2, 32, 16, 128
    page_shape = torch.Size([kv_heads, layers, 2, page_size, dim])
    table = [2**32 // page_shape.numel(), 0, 2**31 // page_shape.numel()]
    pool = torch.empty(max(table) + 1, *page_shape, dtype=torch.float8_e4m3fn, device=device)
    kv = pool[:, :, -1]
    rotary = random_rotary(40, dim, device)
    kernels = TritonKernels(half, device, deterministic)

    for start, end in [(0, 39), (39, 40)]:
        batch = make_batch([Span(table, start, end)], page_size, device)
        qkv = random_rows(end - start, (heads + 2 * kv_heads) * dim, half, device)
        queries = kernels.rotate_and_store(qkv, rotary, kv, batch)

        stored = kv[batch.slots // page_size, :, 1, batch.slots % page_size].flatten(1)
        assert torch.equal(stored.float(), qkv[:, -kv_heads * dim :].to(kv.dtype).float())
        assert_close(
            kernels.attention(queries, kv, batch, 0.1, None),
            reference.attention(queries.float(), kv, batch, 0.1, None),
        )
