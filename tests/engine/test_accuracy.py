"""The real model, disaggregated over NIXL, against transformers in float32."""

import asyncio
import statistics

import pytest
from tokenizers import Tokenizer

from tests.support.in_process import counters, in_process_cluster
from tests.support.tiny_models import logprob_errors

CHUNK = 96
LENGTHS = [1, 2, 15, 16, 17, 18, 32, 33, CHUNK, CHUNK + 1, CHUNK + 2, 4 * CHUNK + 7]
TEXT = (
    "The lighthouse keeper kept a log of every ship that passed the point. In 1874 there were "
    "312 of them, mostly colliers bound for the south, and he wrote down the wind, the tide and "
    "the state of the lamp beside each name. His daughter, who later taught mathematics in the "
    "town, used those pages to show her pupils how an average can hide a storm.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Question: why did the harbour board refuse to pay for a second lens? Answer: "
)


@pytest.fixture(scope="module")
def text_tokens(real_model):
    return Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(TEXT * 5).ids


@pytest.mark.parametrize(
    ("dtype", "worst", "average"),
    [("auto", 0.15, 0.02), pytest.param("float32", 0.005, 0.005, marks=pytest.mark.slow)],
)
async def test_logprobs_match_transformers(real_model, text_tokens, dtype, worst, average):
    prompts = [text_tokens[start : start + length] for start, length in enumerate(LENGTHS)]
    options = {"transport": "nixl", "dtype": dtype, "chunked_prefill_size": CHUNK}
    async with in_process_cluster(real_model, **options) as cluster:
        answers = await asyncio.gather(
            *(cluster.generate(prompt, 18, temperature=0.8, seed=5) for prompt in prompts)
        )

    assert [answer.route.transferred_tokens for answer in answers] == [n - 1 for n in LENGTHS]
    prefill, decode = counters(cluster.prefill), counters(cluster.decode)
    assert (prefill.prompt_rows, prefill.decode_rows) == (sum(LENGTHS) - len(LENGTHS), 0)
    assert (decode.prompt_rows, decode.decode_rows) == (0, 18 * len(LENGTHS))
    assert set(cluster.decode.puller.counters.bytes) == {"nixl"}

    errors = [
        error
        for prompt, answer in zip(prompts, answers, strict=True)
        for error in logprob_errors(real_model, prompt, answer.tokens)
    ]
    print(f"{dtype}: worst {max(errors):.5f}, average {statistics.mean(errors):.5f}")
    assert max(errors) < worst
    assert statistics.mean(errors) < average


@pytest.mark.parametrize(
    "disaggregate",
    ["auto", *(pytest.param(each, marks=pytest.mark.slow) for each in ("always", "never"))],
)
async def test_a_prefix_shared_by_simultaneous_requests_is_computed_once(
    real_model, text_tokens, disaggregate
):
    prompts = [text_tokens[:160] + text_tokens[n : n + 6] for n in range(6)]
    async with in_process_cluster(real_model, disaggregate, transport="nixl") as cluster:
        answers = await asyncio.gather(*(cluster.generate(prompt, 2) for prompt in prompts))

    rows = counters(cluster.prefill).prompt_rows, counters(cluster.decode).prompt_rows
    assert rows == {"always": (190, 0), "auto": (165, 25), "never": (0, 190)}[disaggregate]
    assert sum(answer.route.transferred_tokens for answer in answers) == rows[0]
    assert sorted(answer.route.cached_tokens for answer in answers) == [0] + [160] * 5
