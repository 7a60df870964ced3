import contextlib
import random

import pytest

from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.known_pages import PromptNames
from kvrelay_router.placement import Placement
from kvrelay_router.worker_link import WorkerLink

PROMPT = PromptNames(list(range(1025)), "", "", b"")


def link(name, own=0, backlog=0, running=0, weights="w", holds=0, role="decode"):
    made = WorkerLink(role, "127.0.0.1:1", lambda: None)  # it connects only if it is followed
    sizes = {"page_size": 16, "pool_tokens": 4096, "context_length": 4096}
    made.description = pb.WorkerDescription(id=name, weights_id=weights, model_id=weights, **sizes)
    made.load.report(pb.WorkerStatus(running=running))
    made.load.own_sequences, made.load.own_backlog = own, backlog
    made.pages.update(b"".join(PROMPT.on(made.description)[: holds // 16]), b"")
    return made


async def test_the_least_loaded_decode_worker_is_chosen():
    workers = [link("a", own=2), link("b", own=1, running=9), link("c", own=1)]
    assert Placement("auto").decode_worker(workers) is workers[2]


@pytest.mark.parametrize(("own", "chosen"), [(3, "warm"), (5, "cold")])
async def test_a_cached_prefix_outweighs_some_load_but_not_any(own, chosen):
    workers = [link("cold"), link("warm", own=own, holds=1024)]
    assert Placement("auto").decode_worker(workers, PROMPT).description.id == chosen


async def test_prefill_passes_over_the_busy_the_failed_and_the_different():
    workers = [link("busy", backlog=900), link("failed"), link("other", weights="x")]
    workers.append(link("fine", backlog=10))
    miss = pb.SequenceMiss(length=500, missing=500, failed_worker_id="failed")
    assert Placement("always").prefill_worker(workers, link("decode"), miss) is workers[3]


@pytest.mark.parametrize(
    ("length", "missing", "backlog", "is_remote"),
    [
        (30, 30, 0, True),
        (30, 30, 2000, False),
        (900, 30, 0, False),
        (900, 300, 500, True),
        (900, 300, 2000, False),
        (900, 600, 9000, True),
    ],
)
async def test_auto_decides_by_uncached_length_and_load(length, missing, backlog, is_remote):
    miss, workers = pb.SequenceMiss(length=length, missing=missing), [link("p", backlog=backlog)]
    assert (Placement("auto").prefill_worker(workers, link("d"), miss) is not None) == is_remote
    assert Placement("always").prefill_worker(workers, link("d"), miss) is not None


@pytest.mark.parametrize(
    ("on_decode", "on_peer", "on_prefill", "expected"),
    [
        (0, 0, 0, ("prefill", None)),
        (512, 0, 256, ("prefill", "decode")),
        (512, 768, 256, ("prefill", "peer")),
        (512, 0, 512, ("prefill", None)),
        (0, 992, 0, (None, "peer")),
        (992, 992, 0, (None, None)),
    ],
)
async def test_the_longest_prefix_is_pulled_by_whoever_computes_the_rest(
    on_decode, on_peer, on_prefill, expected
):
    decode, peer = link("decode"), link("peer", holds=on_peer)
    prefill = link("prefill", holds=on_prefill, role="prefill")
    miss = pb.SequenceMiss(length=1024, missing=1024 - on_decode)
    supply = Placement("auto").supply([prefill], [decode, peer, prefill], decode, miss, PROMPT)
    assert tuple(each and each.description.id for each in supply) == expected


async def test_the_choice_is_the_cheapest_of_all_by_the_documented_costs():
    rng = random.Random(0)
    for _ in range(200):
        traits = [
            (rng.randrange(6), rng.choice([0, 64, 512]), rng.randrange(9) * 128) for _ in range(6)
        ]
        workers = [link("w", own, backlog, holds=holds) for own, backlog, holds in traits]
        most = max(holds for *_, holds in traits)
        costs = [64 * own + backlog / 2 + (most - holds) / 4 for own, backlog, holds in traits]
        assert costs[workers.index(Placement("auto").decode_worker(workers, PROMPT))] == min(costs)


async def test_decode_takes_only_its_share_of_a_burst_and_never_a_picture():
    prefill, decode, placement = link("p"), link("d"), Placement("auto")
    miss = pb.SequenceMiss(length=200, missing=200)
    with contextlib.ExitStack() as waiting:
        for _ in range(30):
            is_remote = placement.prefill_worker([prefill], decode, miss)
            waiting.enter_context(
                (prefill.load.tokens if is_remote else decode.load.computing)(200)
            )
        assert (prefill.load.backlog, decode.load.own_computing) == (4000, 2000)
    miss.lacks_media = True
    assert placement.prefill_worker([link("busy", backlog=9000)], decode, miss)
