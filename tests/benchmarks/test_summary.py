from dataclasses import astuple

import numpy as np
import pytest

from kvrelay.bench.completion import RequestFailure, RequestTiming, token_chunk_times
from kvrelay.bench.summary import latency, summarize
from kvrelay.bench.workload import LatencyLimits, Traffic

TRAFFIC = Traffic(3, 10, 5, 3)


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_percentiles_agree_with_numpy(count):
    seconds = np.random.default_rng(count).lognormal(size=count)
    expected = [seconds.mean(), *np.percentile(seconds, [50, 90, 99, 100])]
    assert astuple(latency(seconds.tolist())) == pytest.approx([1000 * x for x in expected])


def test_a_run_worked_out_by_hand():
    steady = RequestTiming(100.0, 101.0, [100.2, 100.3, 100.4, 100.5, 100.6], 10, 0, 5)
    merged = RequestTiming(101.0, 103.0, [102.0, 102.8], 10, 8, 5)
    refused = RequestFailure(102.0, 104.0, "HTTP 429: full")
    summary = summarize(TRAFFIC, [steady, merged, refused], LatencyLimits(500, 500))

    assert (summary.completed, summary.failed, summary.failures) == (2, 1, {"HTTP 429: full": 1})
    assert (summary.prompt_tokens, summary.cached_tokens, summary.output_tokens) == (20, 8, 10)
    assert summary.duration_s == 4
    assert (summary.output_tokens_per_s, summary.total_tokens_per_s) == (2.5, 7.5)
    assert (summary.requests_per_s, summary.goodput_per_s) == (0.5, 0.25)
    assert summary.tokens_per_chunk == 10 / 7
    assert (summary.ttft_ms.mean, summary.ttft_ms.max) == pytest.approx((600, 1000))
    assert (summary.e2e_ms.mean, summary.e2e_ms.max) == pytest.approx((1500, 2000))
    # Merging hides no stall: the reader waited 800 ms, though that is 200 ms a token.
    assert (summary.itl_ms.p50, summary.itl_ms.max) == pytest.approx((100, 800))
    assert (summary.tpot_ms.mean, summary.tpot_ms.max) == pytest.approx((150, 200))


@pytest.mark.parametrize(("ttft", "itl", "good"), [(1000, 250, 1), (999, 250, 0), (1000, 249, 0)])
def test_goodput_needs_both_limits(ttft, itl, good):
    answer = RequestTiming(0.0, 2.0, [1.0, 1.25, 1.5], 10, 0, 3)
    assert summarize(TRAFFIC, [answer], LatencyLimits(ttft, itl)).good_requests == good


def test_a_one_token_answer_has_no_gap():
    summary = summarize(TRAFFIC, [RequestTiming(0.0, 1.0, [0.5], 10, 0, 1)], LatencyLimits())
    assert (summary.itl_ms, summary.tpot_ms, summary.good_requests) == (None, None, 1)


@pytest.mark.parametrize(
    ("texts", "tokens", "kept"),
    [
        pytest.param(["a", "", "é"], 3, [0, 1, 2], id="half a character is a token"),
        pytest.param(["", "a", "b", ""], 3, [0, 1, 2], id="a closing chunk goes first"),
        pytest.param(["", "a", "", "b", ""], 3, [1, 2, 3], id="then an opening one"),
        pytest.param(["", "", ""], 2, [0, 1], id="only special tokens"),
        pytest.param(["a", "b", "c"], 2, [0, 1, 2], id="text is never dropped"),
        pytest.param(["abc", "de"], 5, [0, 1], id="merged tokens"),
    ],
)
def test_which_chunks_count_as_tokens(texts, tokens, kept):
    empty = [index for index, text in enumerate(texts) if not text]
    assert list(token_chunk_times(range(len(texts)), empty, tokens)) == kept
