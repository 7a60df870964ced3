"""What draft and verify steps ask of attention, against a plain sum for each row."""

from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest
import torch

from kvrelay.core.step_arrays import NO_SLOT
from kvrelay.kernels.extensions import latent_kernels
from tests.kernels.latent_checks import CPU, Sizes, latent_step
from tests.kernels.test_lookahead import KERNELS
from tests.kernels.triton.steps import Shape, assert_close, make_step

SHAPE, SIZES, SCALE = Shape(4, 1, 16, 8), Sizes(heads=3, rank=10, rotated=6, page_size=8), 0.3
# Each begins with a row that has one key if the first is skipped, and ends with padding.
STEPS = {
    "decode": [(1, 2), (33, 34), (0, 0)],
    "verify": [(1, 3), (9, 10), (30, 34), (0, 0)],
    "prefill": [(1, 35), (33, 34), (0, 0)],
}


@pytest.fixture(params=KERNELS)
def kernels(request):
    torch.manual_seed(0)
    with np.errstate(all="ignore"):
        yield KERNELS[request.param]()


def slots_seen(pool, extents, first_key, window=None):
    """For each row."""
    return [
        [table[at // 8] * 8 + at % 8 for at in range(max(first_key, stop - (window or stop)), stop)]
        for table, (start, end) in zip(pool.tables, extents, strict=True)
        for stop in range(start + 1, end + 1) or [0]
    ]


def plain_attention(queries, kv, seen):
    """In a pool of latents, an entry is both key and value."""
    keys, values = (kv[:, 0, plane].flatten(0, 1) for plane in (0, -1))
    rows = zip(queries, seen, strict=True)
    return torch.stack([(q @ keys[own].T * SCALE).softmax(dim=1) @ values[own] for q, own in rows])


def on_device(kernels, batch):
    fields = {name: getattr(batch, name) for name in batch.__dataclass_fields__}
    tensors = {name: x.to(kernels.device) for name, x in fields.items() if torch.is_tensor(x)}
    return replace(batch, **tensors)


def check_attention(kernels, pool, batch, seen, window=None):
    queries, kv = torch.randn(len(seen), SHAPE.heads, 16), pool.kv.to(kernels.device, copy=True)
    if kernels.kv_layout == "keys-dim-major":
        keys = kv[:, :, 0]
        keys.copy_(keys.mT.clone(memory_format=torch.contiguous_format).view_as(keys))
    inputs = queries.flatten(1).to(kernels.device), kv, on_device(kernels, batch)
    replay = kernels.capture(lambda: kernels.attention(*inputs, SCALE, window))
    assert_close(replay().cpu(), plain_attention(queries, pool.kv, seen).flatten(1))


def check_latent_attention(kernels, pool, batch, seen):
    queries = torch.randn(len(seen), SIZES.heads, 16)
    parts = [part.flatten(1).to(kernels.device) for part in queries.split(SIZES.rank, dim=2)]
    inputs = *parts, pool.kv.to(kernels.device), on_device(kernels, batch)
    replay = kernels.capture(lambda: kernels.extension(latent_kernels).attention(*inputs, SCALE))
    expected = plain_attention(queries, pool.kv, seen)[:, :, : SIZES.rank]
    assert_close(replay().cpu(), expected.flatten(1))


def as_replayed(batch, max_rows):
    """With room to spare: two sequences of no rows, a page of NaN after each table, more rows."""
    starts = batch.page_starts.tolist()
    tables = [[*batch.pages[a:b].tolist(), 0] if b > a else [] for a, b in pairwise(starts)]
    arrays = {
        "row_starts": [*batch.row_starts.tolist(), *[len(batch.slots)] * 2],
        "kv_lengths": [*batch.kv_lengths.tolist(), 0, 0],
        "page_starts": [*accumulate(map(len, [*tables, [], []]), initial=0)],
        "pages": [*chain(*tables), 2**30],
    }
    tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in arrays.items()}
    return replace(batch, **tensors, max_rows=max_rows)


def selection(seen, top_k):
    return torch.tensor([(own + [NO_SLOT] * top_k)[:top_k] for own in seen], dtype=torch.int32)


@pytest.mark.parametrize(("step", "window"), [("verify", None), ("prefill", None), ("prefill", 21)])
def test_attention_skips_the_tokens_before_the_first_key(kernels, step, window):
    pool, batch = make_step(SHAPE, STEPS[step], torch.float32, CPU)
    seen = slots_seen(pool, STEPS[step], 1, window)
    check_attention(kernels, pool, replace(batch, first_key=1), seen, window)


@pytest.mark.parametrize("step", ["decode", "verify"])
def test_latent_attention_skips_the_tokens_before_the_first_key(kernels, step):
    pool, batch = latent_step(SIZES, STEPS[step], torch.float32)
    seen = slots_seen(pool, STEPS[step], 1)
    check_latent_attention(kernels, pool, replace(batch, first_key=1), seen)


def test_a_sparse_row_has_one_token_fewer_without_the_first(kernels):
    pool, batch = latent_step(SIZES, STEPS["verify"], torch.float32)
    seen = [own[-5:] for own in slots_seen(pool, STEPS["verify"], 1)]
    batch = replace(batch, first_key=1, selected=selection(seen, 5))
    check_latent_attention(kernels, pool, batch, seen)


each_replay = pytest.mark.parametrize(
    ("step", "max_rows"), [("decode", 1), ("decode", 4), ("verify", 16), ("verify", 17)]
)


@each_replay
def test_attention_accepts_a_step_with_room_to_spare(kernels, step, max_rows):
    pool, batch = make_step(SHAPE, STEPS[step], torch.float32, CPU)
    check_attention(kernels, pool, as_replayed(batch, max_rows), slots_seen(pool, STEPS[step], 0))


@each_replay
def test_latent_attention_accepts_a_step_with_room_to_spare(kernels, step, max_rows):
    pool, batch = latent_step(SIZES, STEPS[step], torch.float32)
    seen = slots_seen(pool, STEPS[step], 0)
    check_latent_attention(kernels, pool, as_replayed(batch, max_rows), seen)


def test_sparse_attention_accepts_a_step_with_room_to_spare(kernels):
    pool, batch = latent_step(SIZES, STEPS["verify"], torch.float32)
    seen = [own[-5:] for own in slots_seen(pool, STEPS["verify"], 0)]
    batch = replace(as_replayed(batch, 16), selected=selection(seen, 5))
    check_latent_attention(kernels, pool, batch, seen)
