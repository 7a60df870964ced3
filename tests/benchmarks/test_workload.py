import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kvrelay.bench.workload import PRESETS, Traffic, arrivals, prompts, warm_up_for


def test_arrivals_at_a_rate_are_a_poisson_process():
    times = np.array(list(arrivals(Traffic(20_000, 1, 1, 1, rate=50), seed=1)))
    gaps = np.sort(np.diff(times))
    empirical = np.arange(1, len(gaps) + 1) / len(gaps)
    kolmogorov_smirnov = np.abs(empirical - (1 - np.exp(-50 * gaps))).max()
    assert kolmogorov_smirnov < 1.63 / math.sqrt(len(gaps))  # the 1% critical value
    per_second = np.bincount(times.astype(int))[:-1]
    assert per_second.mean() == pytest.approx(50, rel=0.03)
    assert per_second.var() == pytest.approx(50, rel=0.2)


def test_the_long_prompts_of_interference_come_late_and_evenly():
    streams, long_prompts = PRESETS["interference"]
    assert list(arrivals(streams, seed=1)) == [0, 0, 0, 0]
    assert list(arrivals(long_prompts, seed=1)) == [1, 1.5, 2, 2.5]


def test_a_seed_repeats_a_run():
    traffic = Traffic(5, 20, 1, 1, rate=3)
    assert list(prompts(traffic, 7, 1000)) == list(prompts(traffic, 7, 1000))
    assert list(arrivals(traffic, 7)) == list(arrivals(traffic, 7)) != list(arrivals(traffic, 8))


def test_no_two_seeds_workloads_or_warm_ups_share_the_start_of_a_prompt():
    kinds = [replace(kind, prefix_len=0) for workload in PRESETS.values() for kind in workload]
    kinds += [warm_up_for(PRESETS["batch"][0])]
    starts = [
        tuple(prompt[:3])
        for seed in (1, 2)
        for kind in kinds
        for prompt in prompts(kind, seed, 32_000)
    ]
    assert len(set(starts)) == len(starts)


def test_prefixes_are_shared_evenly_and_suffixes_are_not():
    sent = list(prompts(PRESETS["prefix"][0], 1, 32_000))
    assert {len(prompt) for prompt in sent} == {1024 + 32}
    assert list(Counter(tuple(prompt[:1024]) for prompt in sent).values()) == [8, 8, 8, 8]
    assert len({tuple(prompt[1024:]) for prompt in sent}) == 32


def test_token_ids_stay_in_the_vocabulary_and_above_its_special_start():
    (prompt,) = prompts(Traffic(1, 5000, 1, 1), 1, vocab_size=64)
    assert set(prompt) == set(range(2, 64))
