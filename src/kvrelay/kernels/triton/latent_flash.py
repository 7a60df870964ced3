"""The latent attention kernel: an online softmax whose keys and values are the same entries.

Every head of every row of a sequence reads the same entries, so a program's *lanes* are simply
consecutive (row, head) pairs. As in `flash`, blocks of keys begin at absolute positions and one
that a lane cannot see leaves its sums as they were, so a lane does not depend on its neighbours.
"""

import math

import triton
import triton.language as tl

from kvrelay.kernels.triton.kv_format import load_entries

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a lane that has seen no key yet makes no NaN
_SEARCH_WIDTH = tl.constexpr(256)


@triton.jit(do_not_specialize=["row_starts", "kv_lengths", "page_starts", "pages", "sequences"])
def attend_latents(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    kv: tl.tensor,
    results: tl.tensor,
    log_totals: tl.tensor,
    row_starts: tl.tensor,
    kv_lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    selected: tl.tensor,
    TOP_K: tl.constexpr,
    ONE_ROW_EACH: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Grid: tiles, then splits. `results` and `log_totals` are as `flash.merge` takes them."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles see the most keys
    if ONE_ROW_EACH:
        ROW_TILES: tl.constexpr = (HEADS + LANES - 1) // LANES
        sequence, lanes_before = tile // ROW_TILES, tile % ROW_TILES * LANES
    else:
        sequence, lanes_before = _locate(tile, row_starts, sequences, HEADS, LANES)
    if selected is None:
        row_start = tl.load(row_starts + sequence)
        rows = tl.load(row_starts + sequence + 1) - row_start
    else:  # each row has tokens of its own, as if it were a sequence
        row_start, rows = sequence, 1
    if lanes_before >= rows * HEADS:
        return

    lane = lanes_before + tl.arange(0, LANES)
    live, place = lane < rows * HEADS, row_start.to(tl.int64) * HEADS + lane
    column, pair = tl.arange(0, PADDED_RANK)[None, :], tl.arange(0, PADDED_WIDTH)[None, :]
    query = tl.load(absorbed + place[:, None] * RANK + column, live[:, None] & (column < RANK), 0.0)
    turned = tl.load(rotated + place[:, None] * WIDTH + pair, live[:, None] & (pair < WIDTH), 0.0)

    if selected is None:
        earlier = tl.load(kv_lengths + sequence) - rows
        position = earlier + lane // HEADS
        key_end = earlier + tl.minimum(rows, tl.cdiv(lanes_before + LANES, HEADS))
        pages += tl.load(page_starts + sequence)
    else:
        key_end = TOP_K

    TO_BASE_2: tl.constexpr = _LOG2_E * SCALE
    peak = tl.full((LANES,), _NO_SCORE, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    weighted = tl.zeros((LANES, PADDED_RANK), tl.float32)
    for turn in range(tl.cdiv(tl.cdiv(key_end, BLOCK_KEYS) - split, splits)):
        key = (split + turn * splits) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        if selected is None:
            wanted, token = key < key_end, key.to(tl.uint32)
            page = tl.load(pages + token // PAGE_SIZE, wanted, other=0).to(tl.int64)
            is_seen = key[None, :] <= position[:, None]
            if FIRST_KEY > 0:
                is_seen &= key[None, :] >= FIRST_KEY
        else:
            slot = tl.load(selected + row_start.to(tl.int64) * TOP_K + key, key < TOP_K, other=-1)
            wanted, token = slot >= 0, slot.to(tl.uint32)
            page, is_seen = (token // PAGE_SIZE).to(tl.int64), wanted[None, :]
        entries = kv + (page * PAGE_STRIDE + token % PAGE_SIZE * (RANK + WIDTH))[:, None]
        latents = load_entries(entries + column, wanted[:, None] & (column < RANK), query.dtype)
        keys = load_entries(entries + RANK + pair, wanted[:, None] & (pair < WIDTH), query.dtype)

        scores = tl.dot(turned, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(is_seen, scores * TO_BASE_2, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(query.dtype), latents, weighted, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    place = place * splits + split
    stored = live[:, None] & (column < RANK)
    tl.store(results + place[:, None] * RANK + column, weighted / total[:, None], stored)
    if log_totals is not None:
        tl.store(log_totals + place, peak + tl.log2(total), live)


@triton.jit
def _locate(
    tile: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's sequence, and how many of that sequence's lanes come before it.

    Sequence s begins at tile `row_starts[s] * HEADS // LANES + s`.
    """
    begun = tl.zeros((_SEARCH_WIDTH,), tl.int32)
    for start in range(0, sequences, _SEARCH_WIDTH):
        index = start + tl.arange(0, _SEARCH_WIDTH)
        first = tl.load(row_starts + index, index < sequences, other=0) * HEADS // LANES + index
        begun += ((index < sequences) & (first <= tile)).to(tl.int32)
    sequence = tl.sum(begun, axis=0) - 1
    return sequence, (tile - tl.load(row_starts + sequence) * HEADS // LANES - sequence) * LANES
