"""From router logits to each row's experts, and from those to tiles of one expert each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.config.layer_specs import Routing
from kvrelay.kernels.experts import Routes

NO_PAIR = tl.constexpr(-1)
_LOWEST_KEY = tl.constexpr(-1e30)  # finite, so that -inf can mark what is taken or ruled out
_SCAN = 1024


def choose_experts(
    logits: Tensor, bias: Tensor | None, routing: Routing, gains: Tensor | None
) -> Routes:
    rows, experts = logits.shape
    shares = logits.new_empty(rows, routing.top_k)
    routes = Routes(torch.empty_like(shares, dtype=torch.int32), shares)
    _choose[(rows,)](
        logits,
        bias,
        gains,
        *routes,
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        NORMALIZE=routing.normalize,
        SCALE=routing.scale,
        SOFT_CAP=routing.soft_cap,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_LEADERS=routing.group_leaders,
        SIZE=experts // routing.groups,
        PADDED_GROUPS=triton.next_power_of_2(routing.groups),
        PADDED_SIZE=triton.next_power_of_2(experts // routing.groups),
        PADDED_TOP_K=triton.next_power_of_2(routing.top_k),
        num_warps=1,
    )
    return routes


def sort_into_tiles(chosen: Tensor, first: int, count: int, tile_rows: int) -> Tensor:
    """`[tile, tile_rows]`: indices into the flat `chosen`, and then `NO_PAIR`.

    There are as many tiles as the worst routing needs, which the host knows without asking.
    """
    pairs = chosen.numel()
    tiles = chosen.new_full((min(pairs, pairs // tile_rows + count), tile_rows), NO_PAIR.value)
    bins = max(32, triton.next_power_of_2(count + 1))
    _sort[(count,)](
        chosen, tiles, pairs, first, COUNT=count, BINS=bins, TILE_ROWS=tile_rows, SCAN=_SCAN
    )
    return tiles


@triton.jit
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_LEADERS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """One program for each row. Its experts are laid out `[group, member]`."""
    EXPERTS: tl.constexpr = GROUPS * SIZE
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    real = (group < GROUPS) & (member < SIZE)
    expert = tl.where(real, group * SIZE + member, EXPERTS)
    scores = tl.load(logits + row * EXPERTS + expert, real, other=0.0)
    if SOFT_CAP is not None:
        scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)  # tanh
    scores = tl.where(real, scores, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    keys = scores
    if bias is not None:
        keys += tl.load(bias + expert, real, other=0.0)
    keys = tl.where(real, tl.where(keys > _LOWEST_KEY, keys, _LOWEST_KEY), float("-inf"))

    if TOP_GROUPS < GROUPS:
        merits = tl.max(keys, axis=1, keep_dims=True)
        if GROUP_LEADERS == 2:
            leader = tl.min(tl.where(keys == merits, member, SIZE), axis=1, keep_dims=True)
            others = tl.where(member == leader, float("-inf"), keys)
            merits += tl.max(others, axis=1, keep_dims=True)
        for _ in range(TOP_GROUPS):
            best_group = tl.min(tl.where(merits == tl.max(merits), group, GROUPS))
            merits = tl.where(group == best_group, float("-inf"), merits)
        keys = tl.where(merits == float("-inf"), keys, float("-inf"))

    choice = tl.arange(0, PADDED_TOP_K)
    own_experts = tl.zeros((PADDED_TOP_K,), tl.int32)
    own_shares = tl.zeros((PADDED_TOP_K,), tl.float32)
    for k in range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS))
        own_experts = tl.where(choice == k, best, own_experts)
        own_shares = tl.where(choice == k, tl.sum(tl.where(expert == best, scores, 0)), own_shares)
        keys = tl.where(expert == best, float("-inf"), keys)
    if NORMALIZE:
        own_shares /= tl.sum(own_shares) + 1e-20
    if gains is not None:
        own_shares *= tl.load(gains + own_experts)
    tl.store(chosen + row * TOP_K + choice, own_experts, choice < TOP_K)
    tl.store(shares + row * TOP_K + choice, own_shares * SCALE, choice < TOP_K)


@triton.jit(do_not_specialize=["pairs", "first"])
def _sort(
    chosen: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    BINS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """One program for each expert. Each counts for itself, so none waits for another."""
    own, step = tl.program_id(0), tl.arange(0, SCAN)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, pairs, SCAN):
        expert = tl.load(chosen + start + step, start + step < pairs, other=-1) - first
        counts += tl.histogram(tl.where((expert >= 0) & (expert < COUNT), expert, COUNT), BINS)
    place = TILE_ROWS * tl.sum(tl.where(tl.arange(0, BINS) < own, tl.cdiv(counts, TILE_ROWS), 0))
    for start in range(0, pairs, SCAN):
        mine = tl.load(chosen + start + step, start + step < pairs, other=-1) - first == own
        tl.store(tiles + place + tl.cumsum(mine.to(tl.int32), axis=0) - 1, start + step, mine)
        place += tl.sum(mine.to(tl.int32))
