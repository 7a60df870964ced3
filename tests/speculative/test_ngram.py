"""N-gram speculation gives the output of plain decoding, to the last bit."""

import asyncio

import pytest
from tokenizers import Tokenizer

from kvrelay.speculative.ngram import NgramDrafter
from tests.support.in_process import counters, in_process_cluster

PASSAGE = "The committee meets on the first Monday of each month, and keeps minutes of it all. "


def test_drafts_grow_while_they_are_accepted_and_shrink_when_rejected():
    tokens, lengths = [*range(40), 0, 1, 2], []
    drafter = NgramDrafter(8, tokens, 0)
    for _ in range(4):
        draft = drafter.propose(tokens, 100)
        assert draft == list(range(tokens[-1] + 1, tokens[-1] + 1 + len(draft)))
        tokens += [*draft, draft[-1] + 1]
        lengths.append(len(draft))
    assert lengths == [2, 4, 8, 8]
    drafter.propose(tokens, 100)
    assert drafter.propose([*tokens, 99], 100) == []
    assert drafter.propose([*tokens, 99, 4, 5, 6], 100) == [7, 8]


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


async def test_the_output_is_that_of_plain_decoding(real_model, requests):
    plain, _ = await run(real_model, requests, colocated=True)
    assert [answer.finish for answer in plain] == ["length", "length", "stop"]
    assert not any(answer.route.verify_steps for answer in plain)
    for options in ({}, {"colocated": True, "max_total_tokens": 128}):
        fast, rows = await run(real_model, requests, speculative_algorithm="ngram", **options)
        assert [(a.tokens, a.finish) for a in fast] == [(a.tokens, a.finish) for a in plain]
        assert 0 < fast[0].route.verify_steps < 31 / 2
        assert rows.decode_rows > sum(len(answer.tokens) for answer in fast)  # some were wrong
