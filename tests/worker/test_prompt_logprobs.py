import asyncio
import contextlib

import pytest

from kvrelay.core.sampling_params import ScoringParams
from kvrelay.errors import InvalidRequest
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from tests.support.gates import StepGate
from tests.support.in_process import counters, in_process_cluster, routed, running_worker, until
from tests.support.tiny_models import random_tokens, transformers_logits

PROMPT = random_tokens(150, seed=8)
ASKED = (499, 0, 17)


def score(cluster, start=1, prompt=PROMPT):
    return cluster.score(prompt, ScoringParams(start, 2, ASKED))


async def test_they_match_transformers_across_chunks(tiny_model):
    async with in_process_cluster(tiny_model, dtype="float32", chunked_prefill_size=37) as cluster:
        scores = await score(cluster)
        answer = await cluster.generate(PROMPT, 1, logprob_token_ids=ASKED, top_logprobs=2)
    assert scores.route.decode_worker == cluster.prefill.description.id
    assert [token.id for token in scores.tokens] == PROMPT[1:]
    expected = transformers_logits(tiny_model, PROMPT).log_softmax(dim=-1)
    for token, row in zip(scores.tokens + answer.tokens, expected, strict=True):
        assert [pair[0] for pair in token.top_logprobs] == row.topk(2).indices.tolist()
        assert tuple(pair[0] for pair in token.asked_logprobs) == ASKED
        for token_id, logprob in (token[:2], *token.top_logprobs, *token.asked_logprobs):
            assert logprob == pytest.approx(row[token_id].item(), abs=0.005)
    assert counters(cluster.prefill).prompt_rows == 150 + 5  # generating reused its full pages


async def test_they_are_the_same_cold_or_cached_from_any_start_on_either_role(tiny_model):
    async with in_process_cluster(tiny_model) as cluster:
        cold = (await score(cluster)).tokens
        for start, cached_tokens in ((1, 0), (16, 0), (17, 16), (18, 16), (149, 144)):
            scores = await score(cluster, start)
            assert (scores.tokens, scores.route.cached_tokens) == (cold[start - 1 :], cached_tokens)
    async with in_process_cluster(tiny_model, "never", chunked_prefill_size=7) as cluster:
        scores, _ = await asyncio.gather(score(cluster), cluster.generate([1], 40))
    assert (scores.tokens, scores.route.decode_worker) == (cold, cluster.decode.description.id)


async def test_a_step_holds_few_rows_of_logits_and_an_abort_stops_the_rest(tiny_model):
    async with in_process_cluster(tiny_model) as cluster:
        gate = StepGate(cluster.prefill)
        request = asyncio.create_task(score(cluster, prompt=random_tokens(900, seed=0)))
        await until(lambda: len(gate.held) == 2)
        assert [len(step.draws) for step, _ in gate.held] == [64, 64]
        request.cancel()
        await until(lambda: not cluster.prefill.engine.loop.scheduler.active)
        gate.allow()
        with pytest.raises(InvalidRequest, match="position"):
            await score(cluster, start=150)
    assert counters(cluster.prefill).prompt_rows == 128


async def test_scoring_moves_on_from_a_lost_worker(tiny_model):
    life = contextlib.AsyncExitStack()
    prefill = await life.enter_async_context(running_worker(PREFILL, tiny_model))
    async with (
        life,
        running_worker(DECODE, tiny_model) as decode,
        routed(prefill, decode) as cluster,
    ):
        undisturbed = await score(cluster)
        gate = StepGate(prefill, allowed=1)
        request = asyncio.create_task(score(cluster))
        await until(lambda: gate.held)
        await life.aclose()
        assert (await request).tokens == undisturbed.tokens


async def test_a_group_shares_one_prefill_and_one_pull(tiny_model):
    async def choice(cluster, seed):
        return (await cluster.generate(PROMPT, 5, temperature=1.0, seed=seed, group="one")).route

    async with in_process_cluster(tiny_model) as cluster:
        routes = await asyncio.gather(*(choice(cluster, seed) for seed in range(4)))
    assert [route.transferred_tokens for route in routes] == [149, 0, 0, 0]
    assert counters(cluster.prefill).prompt_rows == 149
    assert counters(cluster.decode).prompt_rows == 3 * 5  # the last, partial page is private
