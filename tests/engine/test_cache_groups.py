"""The promises, and the reuse of prefixes, on a windowed, a delta-rule and a Mamba model."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from kvrelay.config.settings import FleetSettings, RouterSettings
from kvrelay.core.sampling_params import ScoringParams
from kvrelay.errors import SetupError
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from kvrelay_router.dispatch.dispatcher import Dispatcher
from kvrelay_router.workers.registry import WorkerRegistry
from tests.support.engines import PLAIN, generate, running_engine
from tests.support.expert_families import EXPERT_CASES
from tests.support.gates import StepGate, decoded_together
from tests.support.hybrid_families import HYBRID_CASES
from tests.support.in_process import (
    counters,
    in_background,
    in_process_cluster,
    running_worker,
    until,
)
from tests.support.routing import InProcessCluster
from tests.support.speculation import draft_lengths
from tests.support.tiny_models import random_tokens

CASES = EXPERT_CASES | HYBRID_CASES
STEM = random_tokens(100, seed=0)
REQUESTS = [
    (STEM + random_tokens(60, seed=1), {"temperature": 1.0, "seed": 1}),
    (STEM + random_tokens(13, seed=2), {"temperature": 0.7, "seed": 2}),
    (STEM[:45], {"temperature": 1.0, "seed": 3}),
    ([5], {}),
]
NEW_TOKENS = 70
SMALL = {"max_running_requests": 8}


@dataclass
class Model:
    name: str
    folder: Path
    answers: list  # to `REQUESTS`: each alone and cold, with every optimization off


@pytest.fixture(scope="module", params=["gpt-oss", "qwen3.5", "nemotron-h"])
def model(request, tmp_path_factory):
    folder = CASES[request.param].save(tmp_path_factory.mktemp("model"))

    async def run_alone():
        async with running_engine(folder, dtype="auto", **PLAIN) as engine:
            return [await generate(engine, p, NEW_TOKENS, **options) for p, options in REQUESTS]

    return Model(request.param, folder, asyncio.run(run_alone()))


def requests_to(cluster):
    return [cluster.generate(prompt, NEW_TOKENS, **sampling) for prompt, sampling in REQUESTS]


def tokens_of(answers):
    return [answer.tokens for answer in answers]


def scheduler(worker):
    return worker.engine.loop.scheduler


def computed(cluster):
    return sum(counters(each).prompt_rows for each in (cluster.prefill, cluster.decode) if each)


@pytest.mark.parametrize(
    "options",
    [
        {"colocated": True, "chunked_prefill_size": 23},
        {"transport": "nixl"},
        pytest.param({"chunked_prefill_size": 1, "page_size": 5}, marks=pytest.mark.slow),
    ],
    ids=str,
)
async def test_in_a_batch_cold_and_then_cached(model, options):
    async with in_process_cluster(model.folder, **SMALL, **options) as cluster:
        cold = await asyncio.gather(*requests_to(cluster))
        cached = await asyncio.gather(*requests_to(cluster))
    assert tokens_of(cold) == tokens_of(cached) == model.answers
    assert cached[0].route.cached_tokens >= 144 > cold[0].route.cached_tokens


async def test_after_retraction(model):
    async with in_process_cluster(model.folder, **SMALL) as cluster:
        gate, cache = StepGate(cluster.decode), scheduler(cluster.decode).cache
        requests = asyncio.gather(*requests_to(cluster))
        await until(lambda: len(scheduler(cluster.decode).active) == len(REQUESTS))
        taken = cache.reserve([], cache.available)  # so none of them can grow
        gate.allow()
        await until(lambda: scheduler(cluster.decode).retractions)
        cache.release(taken, ())
        cluster.decode.engine.loop.wake()
        assert tokens_of(await requests) == model.answers


async def test_from_the_host_tier(model):
    (prompt, sampling), flags = REQUESTS[0], {"max_total_tokens": 512, "host_cache_gb": 0.05}
    async with in_process_cluster(model.folder, colocated=True, **flags, **SMALL) as cluster:
        await cluster.generate(prompt, 1)
        for seed in range(10, 14):
            await cluster.generate(random_tokens(400, seed), 1)
        again = await cluster.generate(prompt, NEW_TOKENS, **sampling)
    assert again.tokens == model.answers[0]
    assert scheduler(cluster.decode).kv_manager.hit_tokens == {"pool": 0, "host": 144}


async def test_with_drafts_that_are_taken_and_rejected(model, tmp_path, monkeypatch):
    draft_lengths(monkeypatch, 0, 1, 2, 5)
    case = CASES[model.name]  # with four tokens, every n-gram has come before
    folder = replace(case, config=case.config | {"vocab_size": 4}).save(tmp_path)
    prompts = [random_tokens(60, seed, vocab=4) for seed in range(3)]
    async with running_engine(folder, dtype="auto", **PLAIN) as engine:
        plain = [await generate(engine, each, NEW_TOKENS, temperature=1.0) for each in prompts]
    async with in_process_cluster(folder, speculative_algorithm="ngram", **SMALL) as cluster:
        requests = (cluster.generate(each, NEW_TOKENS, temperature=1.0) for each in prompts)
        assert tokens_of(await decoded_together(cluster.decode, *requests)) == plain
    assert (
        5 < counters(cluster.decode).accepted_draft_tokens < counters(cluster.decode).draft_tokens
    )


async def test_after_the_death_of_a_decode_worker(model):
    async with contextlib.AsyncExitStack() as stack:
        lives = [await stack.enter_async_context(contextlib.AsyncExitStack()) for _ in range(3)]
        prefill, *decodes = [
            await life.enter_async_context(running_worker(role, model.folder, **SMALL))
            for life, role in zip(lives, (PREFILL, DECODE, DECODE), strict=True)
        ]
        addresses = ",".join(each.address for each in decodes)
        fleet = WorkerRegistry(FleetSettings(prefill.address, addresses, True))
        await stack.enter_async_context(in_background(fleet.follow()))
        await until(lambda: len(fleet.ready("decode")) == 2 and fleet.ready("prefill"))
        cluster = InProcessCluster(Dispatcher(fleet, RouterSettings()), fleet, prefill, decodes[0])
        gates, (prompt, sampling) = [StepGate(each, allowed=30) for each in decodes], REQUESTS[0]
        request = asyncio.create_task(cluster.generate(prompt, NEW_TOKENS, **sampling))
        await until(lambda: any(gate.held for gate in gates))
        dying = 0 if gates[0].held else 1
        gates[1 - dying].allow()
        await lives[1 + dying].aclose()
        answer = await request
    assert answer.tokens == model.answers[0]
    assert 0 < counters(decodes[1 - dying]).decode_rows < NEW_TOKENS


async def test_prompt_logprobs_after_a_cached_prefix(model):
    prompt, answer = REQUESTS[0][0], model.answers[0]
    async with in_process_cluster(model.folder, colocated=True, **SMALL) as cluster:
        await cluster.generate(prompt, 1)
        before = computed(cluster)
        scored = await cluster.score(prompt + [t.id for t in answer], ScoringParams(len(prompt)))
    assert [token.logprob for token in scored.tokens] == [token.logprob for token in answer]
    assert computed(cluster) - before <= NEW_TOKENS + 16


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize("colocated", [False, True])
async def test_a_chat_reuses_its_earlier_turns(model, colocated, drops_reasoning):
    think, history, reused, reusable = [11, 12, 13], random_tokens(150, seed=3), 0, 0
    flags = {"colocated": colocated, "disaggregate": "auto", **SMALL}
    async with in_process_cluster(model.folder, **flags) as cluster:
        shared = 0
        for turn in range(6):
            history += random_tokens(81 + 7 * turn, seed=turn)
            before = computed(cluster)
            answer = await cluster.generate(history + think, 60, temperature=1.0)
            reusable += shared
            reused += len(history + think) - 1 - (computed(cluster) - before)
            ids = [token.id for token in answer.tokens]
            shared = len(history) if drops_reasoning else len(history + think + ids)
            history += ids[40:] if drops_reasoning else think + ids
            await asyncio.sleep(0.12)  # until the router has heard of the new pages
    assert reused >= 0.9 * reusable


@pytest.mark.parametrize("colocated", [False, True])
async def test_eight_requests_compute_their_system_prompt_once(model, colocated):
    system = random_tokens(1000, seed=4)
    flags = {"colocated": colocated, "max_total_tokens": 16384, **SMALL}
    async with in_process_cluster(model.folder, **flags) as cluster:
        gate = StepGate(cluster.prefill or cluster.decode, allowed=1)
        prompts = [system + random_tokens(30, seed) for seed in range(8)]
        requests = asyncio.gather(*(cluster.generate(each, 2) for each in prompts))
        await asyncio.sleep(0.2)  # they come within one chunk of each other
        gate.allow()
        await requests
    assert computed(cluster) <= len(system) + 8 * (30 + 16)


async def test_a_system_prompt_is_cached_once_a_second_request_has_shown_where_it_ends(model):
    system, rows = random_tokens(1000, seed=4), []
    async with in_process_cluster(model.folder, **SMALL) as cluster:
        for seed in range(4):
            before = computed(cluster)
            await cluster.generate(system + random_tokens(30, seed), 2)
            rows.append(computed(cluster) - before)
    assert rows[1] < 600 and rows[2:] == [37, 37]


async def test_roles_whose_pages_differ_are_refused(tmp_path):
    folder = CASES["granite4, mamba"].save(tmp_path)
    with pytest.raises(SetupError, match="--prefill-tp-size 1 to --decode-tp-size 2: make them"):
        async with running_worker(PREFILL, folder, decode_tp_size=2):
            pass
