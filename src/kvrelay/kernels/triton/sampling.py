"""Sampling without a sort: each filter is a least weight, found by bisection.

A token's weight is `exp((logit - peak) / temperature)`, so the largest is 1. One program serves
one row, which makes it batch-invariant, and pays only for the filters that its row asks for.
Weights are recomputed on each pass: 16-bit logits stay in L2, where stored weights would not.
The draw is by Gumbel-max, with the noise of reference/noise.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.interface import Sampled, SamplingBatch

_LARGEST_BLOCK = 8192
_ELEMENTS_PER_WARP = 256  # one 16-byte load a thread at 16 bits
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_COLDEST = tl.constexpr(1e-30)  # keeps the inverse of a temperature finite


def sample(logits: Tensor, batch: SamplingBatch) -> Sampled:
    rows, vocab = logits.shape
    sampled = Sampled(
        tokens=logits.new_empty(rows, dtype=torch.int32),
        logprobs=logits.new_empty(rows, dtype=torch.float32),
        log_totals=logits.new_empty(rows, dtype=torch.float32),
    )
    block = min(triton.next_power_of_2(vocab), _LARGEST_BLOCK)
    filters = (batch.temperature, batch.top_k, batch.top_p, batch.min_p)
    _sample[(rows,)](
        logits.contiguous(),
        *(setting.contiguous() for setting in (*filters, batch.seed, batch.position)),
        *sampled,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=max(block // _ELEMENTS_PER_WARP, 1),
    )
    return sampled


def nucleus(logits: Tensor, temperature: Tensor, top_p: Tensor) -> Tensor:
    rows, vocab = logits.shape
    scaled = logits.new_empty(rows, vocab, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab), _LARGEST_BLOCK)
    _nucleus[(rows,)](
        logits.contiguous(),
        temperature.contiguous(),
        top_p.contiguous(),
        scaled,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=max(block // _ELEMENTS_PER_WARP, 1),
    )
    return scaled


@triton.jit(do_not_specialize=["temperatures", "top_ps"])
def _nucleus(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    scaled: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    scaled += row.to(tl.int64) * VOCAB
    _, peak, log_total = _summarize(logits, VOCAB, BLOCK)
    sharpness, top_p = 1 / tl.maximum(tl.load(temperatures + row), _COLDEST), tl.load(top_ps + row)
    least = tl.zeros((), tl.float32)
    if (top_p < 1) & (log_total == log_total):
        mass = (top_p * _kept_mass(logits, peak, sharpness, least, VOCAB, BLOCK)).to(tl.float32)
        least = _bisect(logits, peak, sharpness, least, mass, VOCAB, BLOCK, BY_COUNT=False)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        block = (_load_block(logits, start, VOCAB, BLOCK) - peak) * sharpness
        kept = tl.where(tl.exp(block) < least, float("-inf"), block)
        tl.store(scaled + token, kept, token < VOCAB)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "seeds", "positions"])
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    log_totals: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    token, peak, log_total = _summarize(logits, VOCAB, BLOCK)

    temperature = tl.load(temperatures + row)
    if (temperature != 0) & (log_total == log_total):  # a row with no distribution draws nothing
        sharpness = 1 / tl.maximum(temperature, _COLDEST)
        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        least = tl.zeros((), tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            count = top_k.to(tl.float32)
            least = _bisect(logits, peak, sharpness, least, count, VOCAB, BLOCK, BY_COUNT=True)
        if top_p < 1:
            mass = (top_p * _kept_mass(logits, peak, sharpness, least, VOCAB, BLOCK)).to(tl.float32)
            least = _bisect(logits, peak, sharpness, least, mass, VOCAB, BLOCK, BY_COUNT=False)
        least = tl.maximum(least, tl.load(min_ps + row))
        steps = (tl.load(positions + row).to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
        key = _mix64(_mix64(tl.load(seeds + row).to(tl.uint64, bitcast=True)) + steps)
        token = _draw(logits, peak, sharpness, least, key, VOCAB, BLOCK)

    token = tl.minimum(tl.maximum(token, 0), VOCAB - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) - log_total)
    tl.store(log_totals + row, log_total)


@triton.jit
def _load_block(
    logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return tl.load(logits + token, token < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def _summarize(
    logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first token with the largest logit, that logit, and the logsumexp."""
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        peaks = tl.maximum(peaks, _load_block(logits, start, VOCAB, BLOCK))
    peak = tl.max(peaks, axis=0)

    totals = tl.zeros((BLOCK,), tl.float32)
    firsts = tl.full((BLOCK,), VOCAB, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        block = _load_block(logits, start, VOCAB, BLOCK)
        totals += tl.exp(block - peak)
        firsts = tl.minimum(firsts, tl.where(block == peak, start + tl.arange(0, BLOCK), VOCAB))
    return tl.min(firsts, axis=0), peak, peak + tl.log(tl.sum(totals, axis=0))


@triton.jit
def _bisect(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    least: tl.tensor,
    goal: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_COUNT: tl.constexpr,
) -> tl.tensor:
    """The largest weight, from `least` up, that keeps a count or a mass of at least `goal`.

    Weights are ordered as their bits are, so 30 passes always suffice. Each pass also moves the
    bound on to the nearest weight that a token has, which ends most searches far sooner.
    """
    low = least.to(tl.int32, bitcast=True)
    high = tl.full((), _BITS_OF_ONE, tl.int32)
    while low < high:
        pivot = (low + high + 1) >> 1
        kept = tl.zeros((BLOCK,), tl.float32)
        above = tl.full((BLOCK,), _BITS_OF_ONE, tl.int32)
        below = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, VOCAB, BLOCK):
            weights = tl.exp((_load_block(logits, start, VOCAB, BLOCK) - peak) * sharpness)
            bits = weights.to(tl.int32, bitcast=True)
            passes = bits >= pivot
            kept += tl.where(passes, 1.0 if BY_COUNT else weights, 0.0)
            above = tl.where(passes, tl.minimum(above, bits), above)
            below = tl.where(passes, below, tl.maximum(below, bits))
        if tl.sum(kept, axis=0) >= goal:
            low = tl.min(above, axis=0)
        else:
            high = tl.max(below, axis=0)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _kept_weights(
    block: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, least: tl.tensor
) -> tl.tensor:
    weights = tl.exp((block - peak) * sharpness)
    return tl.where(weights >= least, weights, 0.0)


@triton.jit
def _kept_mass(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    least: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """In float64, where a sum over the whole vocabulary still notices each token."""
    sums = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, VOCAB, BLOCK):
        block = _load_block(logits, start, VOCAB, BLOCK)
        sums += _kept_weights(block, peak, sharpness, least).to(tl.float64)
    return tl.sum(sums, axis=0)


@triton.jit
def _draw(
    logits: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    least: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The first kept token with the largest weight over its noise."""
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    best = tl.full((), 1 / 32, tl.float32)  # the largest weight is 1, and no noise reaches 17
    winner = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        weights = _kept_weights(_load_block(logits, start, VOCAB, BLOCK), peak, sharpness, least)
        bits = _mix32(_mix32(token.to(tl.uint32) ^ low) ^ high)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The noise is at least its uniform, so most blocks need no logarithms.
        if tl.max(weights - best * uniform, axis=0) >= 0:
            scores = weights / _exponential(uniform)
            score = tl.max(scores, axis=0)
            first = tl.min(tl.where(scores == score, token, VOCAB), axis=0)
            winner = tl.where(score > best, first, winner)
            best = tl.maximum(best, score)
    return winner


@triton.jit
def _mix64(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@triton.jit
def _mix32(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _exponential(v: tl.tensor) -> tl.tensor:
    """-log(1 - v). The subtraction would round a small v away, so that takes the series."""
    series = v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5)))))
    return tl.where(v < 1 / 16, series, -tl.log(1 - v))
