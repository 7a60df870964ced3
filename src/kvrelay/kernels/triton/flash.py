"""The attention kernels: an online softmax over pages, and the merge of its splits.

A program serves one KV head and a *tile* of one sequence's rows. Each of its *lanes* is one query
head of one row, so a block of keys is read once for the whole group. Blocks begin at absolute
positions and are dealt out to the splits in turn, and a block that a lane cannot see leaves its
sums as they were. So a lane's arithmetic does not depend on which rows share its tile.
"""

import math

import triton
import triton.language as tl

from kvrelay.kernels.triton.kv_format import load_entries

# The sequences that a launch serves.
ONE_ROW = tl.constexpr(0)
SEVERAL_ROWS = tl.constexpr(1)
ANY_ROWS = tl.constexpr(2)

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a lane that has seen no key yet makes no NaN
_SEARCH_WIDTH = tl.constexpr(256)


@triton.jit(do_not_specialize=["row_starts", "kv_lengths", "page_starts", "pages", "sequences"])
def attend(
    queries: tl.tensor,
    kv: tl.tensor,
    results: tl.tensor,
    log_totals: tl.tensor,
    row_starts: tl.tensor,
    kv_lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    lookahead: tl.tensor,
    sequences: tl.tensor,
    SERVES: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    ALWAYS_MASK: tl.constexpr,
) -> None:
    """Grid: tiles times KV heads, then splits.

    `results` is `[entry, head, split, dim]`, and `log_totals`, given when a merge follows, is
    `[entry, head, split]`. An entry is a sequence for `ONE_ROW`, and otherwise a row.
    """
    TILE_ROWS: tl.constexpr = LANES // GROUP
    split, splits = tl.program_id(1), tl.num_programs(1)
    # Backwards: a prompt's last tiles see the most keys, and should not be the last to start.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    if SERVES == ONE_ROW:
        sequence, rows_before = tile, 0
    else:
        sequence, rows_before = locate(tile, row_starts, sequences, TILE_ROWS)
    row_start = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - row_start
    served = rows_before < rows
    if SERVES != ANY_ROWS:
        served &= (rows == 1) == (SERVES == ONE_ROW)
    if not served:
        return

    tile_rows = tl.minimum(rows - rows_before, TILE_ROWS)
    lane, column = tl.arange(0, LANES), tl.arange(0, PADDED_DIM)[None, :]
    lane_row, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    live = (lane_row < tile_rows)[:, None] & (column < DIM)
    row = (row_start + rows_before + lane_row).to(tl.int64)
    query = tl.load(queries + (row * KV_HEADS * GROUP + head)[:, None] * DIM + column, live, 0.0)

    first_position = tl.load(kv_lengths + sequence) - rows + rows_before
    key_end = first_position + tile_rows
    last_seen = lane_row  # counted from `first_position`
    if lookahead is not None:
        last_seen += tl.load(lookahead + row, lane_row < tile_rows, other=0)
        key_end += tl.load(lookahead + row_start + rows_before + tile_rows - 1)
    key_start = FIRST_KEY
    if WINDOW is not None:
        key_start = tl.maximum(_first_seen(first_position, WINDOW, IS_CHUNKED), FIRST_KEY)
    first_block = key_start // BLOCK_KEYS
    first_block += (split + splits - first_block % splits) % splits
    pages += tl.load(page_starts + sequence)
    kv += kv_head.to(tl.int64) * HEAD_STRIDE

    TO_BASE_2: tl.constexpr = _LOG2_E * (SCALE if SOFT_CAP is None else SOFT_CAP)
    if slopes is not None:  # in the units of the scores
        slope = tl.load(slopes + head)[:, None] * (_LOG2_E / TO_BASE_2)
    peak = tl.full((LANES,), _NO_SCORE, tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    if sinks is not None:  # as a key with no value, which the first split has already seen
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    weighted = tl.zeros((LANES, PADDED_DIM), tl.float32)
    in_block = tl.arange(0, BLOCK_KEYS)
    # Counted from zero: from a computed block, Triton 3.9 loses track of the entries' alignment.
    for turn in range(tl.cdiv(tl.cdiv(key_end, BLOCK_KEYS) - first_block, splits)):
        start = (first_block + turn * splits) * BLOCK_KEYS
        key = start + in_block
        wanted = key < key_end
        if WINDOW is not None or FIRST_KEY > 0:
            wanted &= key >= key_start
        key = key.to(tl.uint32)  # divides by a shift, with no fix for the sign
        page = tl.load(pages + key // PAGE_SIZE, wanted, other=0).to(tl.int64)
        entries = kv + (page * PAGE_STRIDE + key % PAGE_SIZE * DIM)[:, None] + column
        mask = wanted[:, None] & (column < DIM)
        keys = load_entries(entries, mask, query.dtype)
        values = load_entries(entries + PAGE_SIZE * DIM, mask, query.dtype)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if SOFT_CAP is not None:
            scores = 2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1  # tanh
        if slopes is not None:
            scores -= slope * ((first_position + lane_row - start)[:, None] - in_block[None, :])
        # Most blocks are seen whole by every row of the tile, and need no mask.
        at_an_edge = (start + BLOCK_KEYS - 1 > first_position) | ALWAYS_MASK
        if WINDOW is not None:
            at_an_edge |= start < _first_seen(key_end - 1, WINDOW, IS_CHUNKED)
        if FIRST_KEY > 0:
            at_an_edge |= start < FIRST_KEY
        if at_an_edge:
            visible = in_block[None, :] <= (first_position + last_seen - start)[:, None]
            if WINDOW is not None:
                oldest = _first_seen(first_position + lane_row, WINDOW, IS_CHUNKED) - start
                visible &= in_block[None, :] >= oldest[:, None]
            if FIRST_KEY > 0:
                visible &= in_block[None, :] >= FIRST_KEY - start
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * TO_BASE_2)
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores * TO_BASE_2 - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(query.dtype), values, weighted, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    entry = sequence.to(tl.int64) if SERVES == ONE_ROW else row
    place = (entry * KV_HEADS * GROUP + head) * splits + split
    tl.store(results + place[:, None] * DIM + column, weighted / total[:, None], live)
    if log_totals is not None:
        tl.store(log_totals + place, peak + tl.log2(total), lane_row < tile_rows)


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    return position // WINDOW * WINDOW if IS_CHUNKED else position + 1 - WINDOW


@triton.jit
def locate(
    tile: tl.tensor, row_starts: tl.tensor, sequences: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's sequence, and how many of that sequence's rows come before it.

    Sequence s begins at tile `row_starts[s] // TILE_ROWS + s`. That wastes at most one tile a
    sequence, and needs no table from the host.
    """
    begun = tl.zeros((_SEARCH_WIDTH,), tl.int32)
    for start in range(0, sequences, _SEARCH_WIDTH):
        index = start + tl.arange(0, _SEARCH_WIDTH)
        first_tile = tl.load(row_starts + index, index < sequences, other=0) // TILE_ROWS + index
        begun += ((index < sequences) & (first_tile <= tile)).to(tl.int32)
    sequence = tl.sum(begun, axis=0) - 1
    tiles_before = tile - tl.load(row_starts + sequence) // TILE_ROWS - sequence
    return sequence, tiles_before * TILE_ROWS


@triton.jit(do_not_specialize=["row_starts", "splits"])
def merge(
    results: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    row_starts: tl.tensor,
    splits: tl.tensor,
    SERVES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Average the splits by their shares of the softmax. Grid: entries, then blocks of heads."""
    entry = tl.program_id(0).to(tl.int64)
    row = entry
    if SERVES == ONE_ROW:
        row = tl.load(row_starts + entry).to(tl.int64)
        if tl.load(row_starts + entry + 1) - row != 1:
            return

    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
    split = tl.arange(0, MAX_SPLITS)[None, :, None]
    column = tl.arange(0, PADDED_DIM)[None, None, :]
    place = (entry * HEADS + head) * splits + split
    present = (head < HEADS) & (split < splits)
    log_total = tl.load(log_totals + place, present, other=_NO_SCORE)
    result = tl.load(results + place * DIM + column, present & (column < DIM), other=0.0)

    share = tl.exp2(log_total - tl.max(log_total, axis=1, keep_dims=True))
    merged = tl.sum(share * result, axis=1, keep_dims=True) / tl.sum(share, axis=1, keep_dims=True)
    tl.store(output + (row * HEADS + head) * DIM + column, merged, (head < HEADS) & (column < DIM))
