"""Routers that know their workers' pages, and workers that pull them from each other."""

import asyncio

import pytest

from kvrelay.kv_cache.page_hash import extend_hashes, root_hash
from kvrelay.kv_transfer.grpc_transport import GrpcReader
from kvrelay.kv_transfer.transport import PullFailed
from tests.support.fleets import begun, client_of, reported, site_of
from tests.support.gates import ReadGate, StepGate
from tests.support.in_process import counters, pages, until
from tests.support.tiny_models import random_tokens

SAMPLED = {"temperature": 1.0, "seed": 5}


def ids(answer):
    return [token.id for token in answer.tokens]


def prompt_rows(site):
    return sum(counters(worker).prompt_rows for worker in site.workers)


async def test_a_router_knows_the_page_hashes_that_a_worker_holds_through_eviction_and_flush(
    tiny_model,
):
    async with site_of(tiny_model, "decode", max_total_tokens=160) as site:
        (worker,), early = site.workers, await site.router()
        prompts = [random_tokens(100, seed) for seed in range(2)]
        for prompt in prompts:
            await early.generate(prompt, 1)
        late = await site.router()

        hashes = [[], []]
        for each, prompt in zip(hashes, prompts, strict=True):
            extend_hashes(each, root_hash(worker.engine.model_id, ""), prompt, 16)
        for router in (early, late):
            await reported(router, worker)
            known = client_of(router, worker).pages
            assert [known.match_prefix(each, or_expected=False) for each in hashes] == [3, 6]
        await early.dispatcher.admin.flush_cache()
        await until(lambda: not len(client_of(late, worker).pages))


@pytest.mark.parametrize("transport", ["grpc", "nixl"])
async def test_the_next_turn_pulls_its_history_from_the_decode_worker(tiny_model, transport):
    async with site_of(tiny_model, "prefill", "decode", transport=transport) as site:
        router, opening = await site.router(), random_tokens(70, seed=0)
        history = opening + ids(await router.generate(opening, 90, **SAMPLED))
        turn, rows = history + random_tokens(100, seed=1), prompt_rows(site)
        answer = await router.generate(turn, **SAMPLED)

        reused = (len(history) - 1) // 16 * 16
        assert answer.route.cached_tokens == reused
        assert answer.route.prefill_worker
        assert prompt_rows(site) - rows == len(turn) - 1 - reused
        assert answer.tokens == (await router.generate(turn, cache_salt="cold", **SAMPLED)).tokens


async def test_a_failed_pull_of_the_history_is_only_a_cache_miss(tiny_model, monkeypatch):
    async with site_of(tiny_model, "prefill", "decode") as site:
        router, opening = await site.router(), random_tokens(20, seed=0)
        turn = opening + ids(await router.generate(opening, 90)) + random_tokens(100, seed=1)
        expected, read = await router.generate(turn, cache_salt="cold"), GrpcReader.read

        async def fail_once(*arguments):
            monkeypatch.setattr(GrpcReader, "read", read)
            raise PullFailed("as the test wishes")

        monkeypatch.setattr(GrpcReader, "read", fail_once)
        answer = await router.generate(turn)
        assert answer.tokens == expected.tokens
        assert (site.workers[0].puller.counters.failures, answer.route.cached_tokens) == (1, 16)


async def test_chats_return_to_their_worker_whichever_router_takes_them(tiny_model):
    async with site_of(tiny_model, "prefill", "decode", "decode") as site:
        one, other = await site.router(), await site.router()
        chats = [random_tokens(80, seed) for seed in range(4)]
        firsts = [await one.generate(chat, 20) for chat in chats]
        assert len({answer.route.decode_worker for answer in firsts}) == 2
        await reported(other, *site.workers)
        for index in (1, 3, 0, 2):
            answer = await other.generate([*chats[index], *ids(firsts[index]), 7, 8, 9])
            assert answer.route.decode_worker == firsts[index].route.decode_worker
            assert (answer.route.cached_tokens, answer.route.transferred_tokens) == (96, 0)
            await reported(other, *site.workers)


async def test_round_robin_alternates_and_pulls_from_no_peer(tiny_model):
    async with site_of(tiny_model, "decode", "decode") as site:
        router, routes = await site.router(routing_policy="round_robin"), []
        for _ in range(4):
            routes.append((await router.generate(random_tokens(100, seed=0))).route)
            await reported(router, *site.workers)
        assert [route.decode_worker for route in routes] == [
            w.description.id for w in site.workers
        ] * 2
        assert [route.cached_tokens for route in routes] == [0, 0, 96, 96]


@pytest.mark.parametrize("roles", [("decode", "decode"), ("prefill", "decode", "decode")])
async def test_a_hot_prefix_spreads_and_is_still_computed_once(tiny_model, roles):
    async with site_of(tiny_model, *roles) as site:
        router, prefix = await site.router(), random_tokens(512, seed=0)
        await router.generate([*prefix, 1])
        await reported(router, *site.workers)
        rows = prompt_rows(site)
        answers = await asyncio.gather(*(router.generate([*prefix, n]) for n in range(12)))
        shares = [
            sum(a.route.decode_worker == w.description.id for a in answers) for w in site.workers
        ]
        assert min(shares[-2:]) >= 4
        assert prompt_rows(site) == rows
        assert {answer.route.cached_tokens for answer in answers} == {512}


async def test_requests_sent_together_share_a_prefill_that_no_worker_has_reported(tiny_model):
    async with site_of(tiny_model, "prefill", "prefill", "decode", "decode") as site:
        router, prefix = await site.router(), random_tokens(1024, seed=0)
        await asyncio.gather(*(router.generate([*prefix, n]) for n in range(4)))
        assert prompt_rows(site) == 1024


async def test_pages_pinned_for_a_peer_are_unpinned_for_a_stream_and_the_peer_computes(
    tiny_model, monkeypatch
):
    async with site_of(tiny_model, "decode", "decode", max_total_tokens=256) as site:
        holder, puller = site.workers
        direct, both = await site.router(holder), await site.router()
        prompt = random_tokens(129, seed=0)
        expected = await direct.generate(prompt, 2)
        await reported(both, holder)

        steps, reads = StepGate(holder, allowed=1), ReadGate(monkeypatch)
        _, stream = await begun(direct, random_tokens(10, seed=1), 240)
        await until(lambda: client_of(both, holder).load.sequences)
        answer = asyncio.create_task(both.generate(prompt, 2))
        await reads.reached.wait()
        assert pages(holder).in_use == 9
        steps.allow()
        await stream  # it has needed the whole pool, and has overwritten the pinned pages
        reads.opened.set()
        assert (await answer).tokens == expected.tokens
        assert puller.puller.counters.failures == 1
