"""Several prompts in one call, and several answers to one prompt."""

import asyncio
from collections import defaultdict

import pytest

from kvrelay import errors
from kvrelay_router.runtime.interleaving import interleave
from kvrelay_router.serving.engine import MAX_ANSWERS_AT_ONCE
from tests.router.harness import EOS, STALL, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


def repeat_the_prompt(request):
    """So an answer to a short prompt ends first."""
    return [[token] for token in (*request.prompt, EOS)]


async def test_choices_are_indexed_prompt_by_prompt_and_prompts_count_once(router):
    router.cluster.script = repeat_the_prompt
    body = {"prompt": ["one two three", "four"], "n": 3}
    counted = await router.metric("kvrelay_prompt_tokens_total")
    whole = await router.post("/v1/completions", **body)
    assert await router.metric("kvrelay_prompt_tokens_total") == counted + 4
    *events, last = await router.stream(
        "/v1/completions", **body, stream_options={"include_usage": True}
    )

    expected = list(enumerate(["one two three"] * 3 + ["four"] * 3))
    streamed = defaultdict(str)
    for event in events:
        [choice] = event["choices"]
        streamed[choice["index"]] += choice["text"]
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == expected
    assert sorted(streamed.items()) == expected
    assert (
        last["usage"]
        == whole["usage"]
        == {
            "prompt_tokens": 4,
            "completion_tokens": 18,
            "total_tokens": 22,
            "prompt_tokens_details": {"cached_tokens": 2},
        }
    )


async def test_each_chat_choice_opens_with_its_role(router):
    router.cluster.script = [[5], [EOS]]
    messages = [{"role": "user", "content": "Hi"}]
    events = await router.stream("/v1/chat/completions", messages=messages, n=2)
    for index in (0, 1):
        own = [event["choices"][0] for event in events if event["choices"][0]["index"] == index]
        assert [choice["delta"].get("role") for choice in own] == ["assistant", None, None]


async def test_choices_share_a_group_and_have_seeds_of_their_own(router):
    for seed, n in ((7, 3), (7, 2), (8, 2), (7, 1)):
        await router.post("/v1/completions", prompt="Hi", seed=seed, n=n, rid="same")
    seeds = [request.sampling.seed for request in router.cluster.requests]
    groups = [request.group for request in router.cluster.requests]
    assert (seeds[0], seeds[3:5], seeds[5], seeds[7]) == (7, seeds[:2], 8, 7)
    assert len({*seeds[:3], *seeds[5:7]}) == 5
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 3, 5, 5, 7]
    assert groups[7] is None


async def test_generate_takes_parameters_for_each_prompt(router):
    router.cluster.script = repeat_the_prompt
    body = {
        "input_ids": [[5, 6, 7], [8]],
        "sampling_params": [{"max_new_tokens": 2, "n": 2}, None],
        "return_logprob": [False, True],
        "token_ids_logprob": [None, [9]],
        "custom_logit_processor": ["ban", None],
        "rid": "mine",
    }
    answers = await router.post("/generate", **body)
    latest = {event["index"]: event for event in await router.stream("/generate", **body)}

    for each in (answers, [latest[index] for index in range(3)]):
        assert [answer["output_ids"] for answer in each] == [[5, 6], [5, 6], [8, EOS]]
        metas = [answer["meta_info"] for answer in each]
        assert [meta["id"] for meta in metas] == ["mine_0", "mine_0", "mine_1"]
        assert ["output_token_ids_logprobs" in meta for meta in metas] == [False, False, True]
    processors = [request.sampling.processor for request in router.cluster.requests[:3]]
    assert [processor and processor.name for processor in processors] == ["ban", "ban", None]


async def test_generate_lists_the_choices_of_a_lone_prompt(router):
    answers = await router.post("/generate", text="Hi", sampling_params={"n": 2})
    assert [answer["output_ids"] for answer in answers] == [[EOS], [EOS]]


async def test_the_largest_batch_of_token_ids_is_answered(router):
    answer = await router.post("/v1/completions", prompt=[[5] * 500] * 1024)
    assert [choice["index"] for choice in answer["choices"]] == list(range(1024))


async def test_one_failure_ends_the_whole_batch(router):
    failing = [[5], [5], errors.Unavailable("Gone.")]
    router.cluster.script = lambda request: failing if request.prompt == [6] else [[5], STALL]
    failed = {"name": "kvrelay_requests_total", "api": "completions", "outcome": "unavailable"}
    before = await router.metric(**failed)
    *_, last = await router.stream("/v1/completions", prompt=[[5], [6], [7]])
    assert (last["error"]["message"], router.cluster.running) == ("Gone.", 0)
    assert await router.metric(**failed) == before + 1


async def test_a_large_batch_runs_in_parts_and_a_hang_up_ends_all_of_it(router):
    router.cluster.script = [STALL]
    body = {"prompt": [[5]] * 100, "n": 2}
    call = asyncio.create_task(router.http.post("/v1/completions", json=body))
    await until(lambda: router.cluster.running >= MAX_ANSWERS_AT_ONCE)
    call.cancel()
    await until(lambda: router.cluster.running == 0)
    assert len(router.cluster.requests) == MAX_ANSWERS_AT_ONCE


async def test_streams_wait_for_a_slow_reader_but_a_failure_does_not():
    produced, closed, may_fail = [], asyncio.Event(), asyncio.Event()

    async def plentiful():
        try:
            for item in range(1000):
                produced.append(item)
                yield item
        finally:
            closed.set()

    async def failing():
        yield -1
        await may_fail.wait()
        raise errors.Unavailable("Gone.")

    merged = interleave([plentiful(), failing()], at_once=2)
    read = 1
    while await anext(merged) != -1:
        read += 1
    await asyncio.sleep(0.02)
    assert len(produced) <= read + 2 < 10
    may_fail.set()
    await asyncio.wait_for(closed.wait(), 5)
    with pytest.raises(errors.Unavailable):
        async for _ in merged:
            pass
