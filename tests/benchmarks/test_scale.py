"""Work is counted in lines of Python run, which no other load on the machine can change."""

import random
import sys

import pytest

from benchmarks.scale import growth, placement, relay
from kvrelay.sampling.params import SamplingParams
from kvrelay_router.cluster import TokenRequest
from kvrelay_router.known_pages import PromptNames
from kvrelay_router.placement import Placement


def lines_run(work):
    total = 0

    def trace(*_):
        nonlocal total
        total += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return total


@pytest.mark.parametrize("name", growth.CASES)
def test_ten_times_the_size_is_ten_times_the_work(name):
    case, _ = growth.CASES[name]
    assert lines_run(case(3200)) < 12 * lines_run(case(320))


async def test_a_prefix_that_all_workers_hold_is_not_searched_on_each():
    def lines_for(prompt_tokens):
        everyone = placement.fleet_of(256, 256, random.Random(0))
        request = TokenRequest("a", list(range(prompt_tokens)), SamplingParams(1))
        names = PromptNames(request.prompt, "", "", b"")
        for link in everyone:
            link.pages.update(b"".join(names.on(link.description)[:-2]), b"")
        return lines_run(lambda: Placement("auto").decode_worker(everyone, names))

    assert lines_for(8000) < 1.05 * lines_for(80)


@pytest.mark.slow
async def test_every_simulated_stream_arrives_whole():
    figures = await relay.measure(streams=40, paces_ms=[5], seconds=0.4)
    assert len(figures) == len(relay.APIS)
    assert all(row["tokens_per_message"] >= 1 for row in figures.values())
