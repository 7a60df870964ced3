"""N-gram speculation gives the output of plain decoding, to the last bit."""

import asyncio

import pytest
from tokenizers import Tokenizer

from kvrelay.speculative.ngram import NgramLookup
from tests.support.in_process import counters, in_process_cluster
from tests.support.speculation import draft_lengths

PASSAGE = "The committee meets on the first Monday of each month, and keeps minutes of it all. "


def test_it_finds_what_last_followed_the_newest_tokens():
    tokens = [1, 2, 3, 7, 8, 1, 2, 3, 9, 4, 1, 2]
    lookup = NgramLookup(tokens, 0)
    assert lookup.continuation(3) == []
    tokens.append(3)
    assert lookup.continuation(3) == [9, 4, 1]


def test_a_repetition_goes_on_past_the_end():
    assert NgramLookup([5, 1, 2, 1, 2, 1], 0).continuation(5) == [2, 1, 2, 1, 2]


def test_placeholders_are_not_searched():
    tokens = [0, 0, 0, 0, 5, 6, 0, 0, 0]
    assert NgramLookup(tokens, 0).continuation(2) == [5, 6]
    assert NgramLookup(tokens, first=4).continuation(2) == []


@pytest.fixture(scope="module")
def requests(real_model):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    prompt = tokenizer.encode(PASSAGE * 3 + "The committee").ids
    minutes = frozenset(tokenizer.encode(" minutes").ids)
    return [
        {"prompt": prompt, "max_new_tokens": 31, "top_logprobs": 2},
        {"prompt": prompt, "max_new_tokens": 40, "temperature": 1.1, "seed": 3},
        {"prompt": prompt[5:], "max_new_tokens": 40, "stop_token_ids": minutes},
    ]


async def run(model, requests, **options):
    async with in_process_cluster(model, **options) as cluster:
        answers = await asyncio.gather(*(cluster.generate(**request) for request in requests))
    return answers, counters(cluster.decode)


async def test_the_output_is_that_of_plain_decoding(real_model, requests, monkeypatch):
    draft_lengths(monkeypatch, 6)
    plain, _ = await run(real_model, requests, colocated=True)
    assert [answer.finish for answer in plain] == ["length", "length", "stop"]
    assert not any(answer.route.verify_steps for answer in plain)
    for options in ({}, {"colocated": True, "max_total_tokens": 128}):
        fast, rows = await run(real_model, requests, speculative_algorithm="ngram", **options)
        assert [(a.tokens, a.finish) for a in fast] == [(a.tokens, a.finish) for a in plain]
        assert 0 < fast[0].route.verify_steps < 31 / 2
        assert rows.decode_rows > sum(len(answer.tokens) for answer in fast)  # some were wrong
