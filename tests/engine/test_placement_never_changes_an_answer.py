"""Promise 1, on the real model: tokens and logprobs are equal to the last bit."""

import asyncio

import pytest

from tests.support.gates import decoded_together
from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import random_tokens

STEM = random_tokens(35, seed=0, vocab=49152)
REQUESTS = [
    (STEM + random_tokens(40, seed=1), {}),
    (STEM + random_tokens(13, seed=2), {"temperature": 1.0, "seed": 1, "top_logprobs": 3}),
    (STEM[:17], {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "seed": 2}),
    ([504], {"temperature": 1.3, "min_p": 0.02, "seed": 3}),
]
NEW_TOKENS = 36


def requests_to(cluster):
    return [cluster.generate(prompt, NEW_TOKENS, **sampling) for prompt, sampling in REQUESTS]


def tokens_of(answers):
    return [answer.tokens for answer in answers]


@pytest.fixture(scope="module")
def plain(real_model):
    """Each request alone and cold, on one worker, with every optimization off."""

    async def run_alone():
        async with in_process_cluster(
            real_model,
            colocated=True,
            disable_radix_cache=True,
            disable_overlap_schedule=True,
            disable_cuda_graph=True,
        ) as cluster:
            return [await cluster.generate(p, NEW_TOKENS, **options) for p, options in REQUESTS]

    return tokens_of(asyncio.run(run_alone()))


@pytest.mark.parametrize(
    "options",
    [
        {"colocated": True},
        pytest.param(
            {"colocated": True, "chunked_prefill_size": 7, "cpu_threads": 1}, marks=pytest.mark.slow
        ),
        {"transport": "nixl"},
        pytest.param(
            {"transport": "nixl", "chunked_prefill_size": 1, "page_size": 5}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"transport": "grpc", "chunked_prefill_size": 23, "cpu_threads": 3},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
async def test_in_a_batch_cold_and_then_cached(real_model, plain, options):
    async with in_process_cluster(real_model, **options) as cluster:
        cold = await asyncio.gather(*requests_to(cluster))
        cached = await asyncio.gather(*requests_to(cluster))
    assert tokens_of(cold) == plain
    assert tokens_of(cached) == plain
    assert cached[0].route.cached_tokens >= 64 > cold[0].route.cached_tokens
    assert (cold[0].route.transferred_tokens > 0) == ("transport" in options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"colocated": True, "disable_radix_cache": True}, marks=pytest.mark.slow),
        {"transport": "nixl"},
    ],
    ids=str,
)
async def test_after_retraction(real_model, plain, options):
    async with in_process_cluster(real_model, max_total_tokens=224, **options) as cluster:
        answers = await decoded_together(cluster.decode, *requests_to(cluster))
    assert sum(answer.route.retractions for answer in answers) > 0
    assert tokens_of(answers) == plain


async def test_when_the_output_so_far_becomes_the_prompt(real_model, plain):
    prompt, sampling = REQUESTS[1]
    resumed = prompt + [token.id for token in plain[1][:20]]
    async with in_process_cluster(real_model) as cluster:
        answer = await cluster.generate(resumed, NEW_TOKENS - 20, **sampling)
    assert answer.tokens == plain[1][20:]
