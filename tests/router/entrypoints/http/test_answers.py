"""What the three generation routes answer, given exact tokens."""

import openai
import pytest

from kvrelay.core.sampling_params import SamplingParams
from tests.router.harness import EOS, LIMITS, MODEL_NAME, STALL, VOCAB_SIZE, logprob_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

HELLO = [{"role": "user", "content": "Hello there"}]


def grouped(ids, size):
    return [ids[start : start + size] for start in range(0, len(ids), size)]


@pytest.fixture
def client(router):
    url = f"{router.http.base_url}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)


async def test_generate_answers_in_sglangs_shape(router, oracle):
    ids = [*oracle.encode(" blue sky"), EOS]
    router.cluster.script = grouped(ids, 2)
    answer = await router.post(
        "/generate",
        text="It is a",
        rid="mine",
        return_logprob=True,
        top_logprobs_num=1,
        return_text_in_logprobs=True,
    )
    meta = answer.pop("meta_info")
    assert answer == {"text": " blue sky", "output_ids": ids}
    times = meta.pop("time_stats")
    assert 0 < times["first_token_seconds"] <= times["total_seconds"] == meta.pop("e2e_latency")
    assert meta == {
        "id": "mine",
        "finish_reason": {"type": "stop", "matched": EOS},
        "prompt_tokens": 3,
        "completion_tokens": 3,
        "cached_tokens": 1,
        "transferred_tokens": 2,
        "prefill_worker": "prefill-1",
        "decode_worker": "decode-1",
        "migrations": 3,
        "num_retractions": 0,
        "weight_version": "first",
        "system_fingerprint": "fp_1",
        "input_token_logprobs": [[None, oracle.encode(" a")[0], " a"]],
        "input_top_logprobs": [None],
        "normalized_prompt_logprob": None,
        "output_token_logprobs": [[logprob_of(i), i, oracle.decode([i])] for i in ids],
        "output_top_logprobs": [[[-1.0, 100, oracle.decode([100])]]] * 3,
    }


async def test_generate_streams_cumulatively(router, oracle):
    ids = oracle.encode(" one two three")
    router.cluster.script = grouped(ids, 1)
    events = await router.stream(
        "/generate", input_ids=[5], sampling_params={"max_new_tokens": 3}, return_logprob=True
    )
    assert [event["text"] for event in events] == [" one", " one two", " one two three"]
    assert [event["output_ids"] for event in events] == [ids[:1], ids[:2], ids]
    metas = [event["meta_info"] for event in events]
    assert [meta["finish_reason"] for meta in metas] == [
        None,
        None,
        {"type": "length", "length": 3},
    ]
    assert [meta["decode_worker"] for meta in metas] == ["decode-1"] * 3
    assert metas[1]["output_token_logprobs"] == [[logprob_of(i), i, None] for i in ids[:2]]


async def test_a_batch_of_one_is_answered_as_a_batch(router):
    [answer] = await router.post("/generate", input_ids=[[5, 6]])
    [event] = await router.stream("/generate", text=["Hi"])
    await router.post("/v1/completions", prompt=[[5, 6]])
    assert (answer["output_ids"], event["index"]) == ([EOS], 0)
    assert router.cluster.requests[0].prompt == router.cluster.requests[2].prompt == [5, 6]


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_openai_client_reads_completions(router, client, oracle):
    ids = oracle.encode(" one two three")
    router.cluster.script = grouped(ids, 2)
    request = {"model": MODEL_NAME, "prompt": "Count:", "max_tokens": 3, "logprobs": 1}
    whole = await client.completions.create(**request)
    stream = await client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]

    [choice] = whole.choices
    assert (choice.text, choice.finish_reason) == (" one two three", "length")
    assert choice.logprobs.tokens == [" one", " two", " three"]
    assert choice.logprobs.text_offset == [0, 4, 8]
    assert choice.logprobs.token_logprobs == [logprob_of(i) for i in ids]
    assert choice.logprobs.top_logprobs[0] == {oracle.decode([100]): -1, " one": logprob_of(ids[0])}
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (2, 5)
    assert whole.usage.prompt_tokens_details.cached_tokens == 1
    assert [chunk.choices[0].text for chunk in chunks] == [" one two", " three"]
    assert [chunk.choices[0].logprobs.text_offset for chunk in chunks] == [[0, 4], [8]]
    assert [chunk.usage for chunk in chunks] == [None, None]
    assert (last.choices, last.usage) == ([], whole.usage)


async def test_openai_client_reads_chat(router, client, oracle):
    router.cluster.script = grouped([*oracle.encode("Hi 🦜!"), EOS], 1)
    request = {"model": MODEL_NAME, "messages": HELLO, "logprobs": True, "top_logprobs": 2}
    [whole] = (await client.chat.completions.create(**request)).choices
    async with client.chat.completions.stream(**request) as stream:
        [streamed] = (await stream.get_final_completion()).choices

    for choice in (whole, streamed):
        assert (choice.message.role, choice.message.content) == ("assistant", "Hi 🦜!")
        assert choice.finish_reason == "stop"
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hi 🦜!<|im_end|>"
        assert [top.logprob for top in entries[0].top_logprobs] == [-1, -2]
    expected = oracle.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert router.cluster.requests[0].prompt == expected
    # A reply can be sent back as it came.
    await client.chat.completions.create(
        model=MODEL_NAME, messages=[*HELLO, whole.message.model_dump(), *HELLO]
    )


async def test_usage_can_come_with_every_event(router):
    router.cluster.script = [[5], [6, 7], [EOS]]
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = await router.stream("/v1/completions", prompt="Hi", stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 3, 4, 4]
    events = await router.stream("/v1/chat/completions", messages=HELLO, stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events] == [0, 1, 3, 4, 4]


@pytest.mark.parametrize("group", [1, 2, 3, 100])
async def test_output_ends_at_the_token_that_completes_a_stop_string(router, oracle, group):
    kept = oracle.encode("a </en b</end>")
    router.cluster.script = [*grouped(kept + oracle.encode(" more words"), group), STALL]
    request = {"prompt": "Hi", "stop": "</end>", "logprobs": 0, "max_tokens": 99}
    whole = await router.post("/v1/completions", **request)
    events = await router.stream("/v1/completions", **request)

    [choice] = whole["choices"]
    assert (choice["text"], choice["matched_stop"]) == ("a </en b", "</end>")
    assert choice["logprobs"]["token_logprobs"] == [logprob_of(i) for i in kept]
    assert whole["usage"]["completion_tokens"] == len(kept)
    assert "".join(event["choices"][0]["text"] for event in events) == "a </en b"
    assert events[-1]["choices"][0]["finish_reason"] == "stop"
    assert router.cluster.running == 0


@pytest.mark.parametrize("ending", [[], [EOS]])
async def test_a_held_near_miss_is_sent_when_the_answer_ends(router, oracle, ending):
    ids = oracle.encode("a </en") + ending
    router.cluster.script = grouped(ids, 1)
    answer = await router.post("/v1/completions", prompt="Hi", stop=["</end>"], max_tokens=len(ids))
    assert answer["choices"][0]["text"] == "a </en"


async def test_a_stop_string_in_the_last_allowed_token_is_a_stop(router, oracle):
    router.cluster.script = [oracle.encode("a b")]
    answer = await router.post("/v1/completions", prompt="Hi", stop=" b", max_tokens=2)
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == ("a", "stop")


async def test_a_stop_token_is_counted_but_not_shown(router, oracle):
    ids = oracle.encode("a b")
    router.cluster.script = [ids]
    answer = await router.post("/generate", text="Hi", sampling_params={"stop_token_ids": ids[1:]})
    assert (answer["text"], answer["output_ids"]) == ("a", ids)
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": ids[1]}


async def test_a_character_split_between_prompt_and_answer_comes_out_whole(router, oracle):
    *prompt, last_byte = oracle.encode("Look: 🦜")
    cut_short = oracle.encode("🦜")[:-1]
    router.cluster.script = grouped([last_byte, VOCAB_SIZE - 1, *cut_short], 1)
    request = {"prompt": prompt, "max_tokens": 2 + len(cut_short), "logprobs": 0}
    events = await router.stream("/v1/completions", **request)
    whole = await router.post("/v1/completions", **request)
    assert "".join(event["choices"][0]["text"] for event in events) == "🦜"
    assert whole["choices"][0]["text"] == "🦜"
    assert "\ufffd" not in str(whole)


async def test_every_sampling_option_reaches_the_cluster(router):
    options = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "stop_token_ids": [9]}
    common = {"cache_salt": "tenant", "rid": "mine"}
    await router.post(
        "/generate",
        text="Hi",
        sampling_params={**options, "max_new_tokens": 3, "sampling_seed": 4},
        **common,
    )
    await router.post("/v1/completions", prompt="Hi", max_tokens=3, seed=4, **options, **common)
    await router.post(
        "/v1/chat/completions",
        messages=HELLO,
        max_tokens=8,
        max_completion_tokens=3,
        seed=4,
        **options,
        **common,
    )
    sampling = SamplingParams(
        3,
        temperature=0.5,
        top_k=7,
        top_p=0.9,
        min_p=0.1,
        seed=4,
        stop_token_ids=frozenset({9, EOS}),
    )
    expected = ("mine", "tenant", sampling)
    assert [(r.id, r.cache_salt, r.sampling) for r in router.cluster.requests] == [expected] * 3


@pytest.mark.parametrize(
    ("options", "field", "expected"),
    [
        ({}, "temperature", 1.0),
        ({"temperature": 1e-6}, "temperature", 0.0),
        ({"top_k": -1}, "top_k", 0),
        ({"top_k": 10**9}, "top_k", 0),
        ({"top_p": 1e-300}, "top_p", 1e-9),
        ({"seed": 0}, "seed", 0),
        ({"seed": -1}, "seed", 2**64 - 1),
        ({"seed": 2**100 + 5}, "seed", 5),
        ({"ignore_eos": True, "stop_token_ids": [9], "max_tokens": 1}, "stop_token_ids", {9}),
    ],
)
async def test_options_are_brought_into_the_samplers_ranges(router, options, field, expected):
    await router.post("/v1/completions", prompt="Hi", **options)
    assert getattr(router.cluster.requests[0].sampling, field) == expected


async def test_requests_without_a_seed_get_different_ones(router):
    for _ in range(2):
        await router.post("/v1/completions", prompt="Hi")
    first, second = router.cluster.requests
    assert first.sampling.seed != second.sampling.seed


async def test_default_lengths_follow_each_api_and_shrink_to_fit(router):
    await router.post("/generate", text="Hi")
    await router.post("/v1/completions", prompt="Hi")
    await router.post("/generate", input_ids=[5] * (LIMITS.context_length - 1))
    await router.post("/v1/chat/completions", messages=HELLO)
    room = LIMITS.context_length - len(router.cluster.requests[-1].prompt)
    assert [r.sampling.max_new_tokens for r in router.cluster.requests] == [128, 16, 1, room]


async def test_text_parts_nulls_and_neutral_options_change_nothing(router):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    nulls = ["model", "temperature", "stop", "max_tokens", "stream", "logprobs", "tools", "regex"]
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "user": "me", "stop": ""}
    fixed = {"seed": 1, "rid": "mine"}
    path = "/v1/chat/completions"
    await router.post(path, messages=HELLO, **fixed)
    await router.post(path, messages=[{"role": "user", "content": parts, "name": None}], **fixed)
    await router.post(path, messages=HELLO, **dict.fromkeys(nulls), **fixed)
    await router.post(path, messages=HELLO, **neutral, **fixed)
    assert router.cluster.requests == [router.cluster.requests[0]] * 4
