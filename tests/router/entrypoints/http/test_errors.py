"""Bad input, failures and hang-ups over HTTP."""

import asyncio
import codecs
import dataclasses
import json
import math

import pytest

from kvrelay import errors
from kvrelay_router.core.request import MAX_BODY_BYTES
from tests.router.harness import EOS, LIMITS, STALL, VOCAB_SIZE, WIDTH, error_of, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

GENERATE, COMPLETE, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
VALID = {
    GENERATE: {"text": "Hi"},
    COMPLETE: {"prompt": "Hi"},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
}
LOGPROBS = {"return_logprob": True}
EMBEDS = {"text": None, "input_embeds": [[0.5] * WIDTH] * 2}
TOOL = {"function": {"name": "g"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

# The route, what is wrong, the field to blame, and words that the message must hold.
BAD_REQUESTS = [
    (COMPLETE, {"prompt": ""}, "prompt", "empty"),
    (COMPLETE, {"prompt": []}, "prompt", "empty"),
    (COMPLETE, {"prompt": [[]]}, "prompt", "empty"),
    (COMPLETE, {"prompt": None}, "prompt", "string"),
    (COMPLETE, {"prompt": [1, 2.5]}, "prompt[1]", "integer"),
    (COMPLETE, {"prompt": [VOCAB_SIZE]}, "prompt", f"0 to {VOCAB_SIZE - 1}"),
    (COMPLETE, {"prompt": [5, -1]}, "prompt", "-1 is out of vocabulary"),
    (COMPLETE, {"prompt": [2**80]}, "prompt", "0 to"),
    (COMPLETE, {"prompt": [5] * 512}, "prompt", "context length of 512"),
    (COMPLETE, {"prompt": [5] * 600}, "prompt", "This model's maximum context length is 512"),
    (COMPLETE, {"max_tokens": 600}, "max_tokens", "context_length_exceeded"),
    (COMPLETE, {"prompt": "word " * 600}, "prompt", "context length of 512"),
    (COMPLETE, {"prompt": "word " * 10**6}, "prompt", "characters, too many for the context"),
    (COMPLETE, {"prompt": ["a"] * 1025}, "prompt", "at most 1024 prompts"),
    (COMPLETE, {"prompt": [[5], [VOCAB_SIZE]]}, "prompt", "0 to"),
    (COMPLETE, {"prompt": [5] * 513, "max_tokens": 0}, "prompt", "context length of 512"),
    (COMPLETE, {"prompt": [[5] * 400] * 32, "n": 128, "echo": True}, "prompt", "1000512 tokens"),
    (COMPLETE, {"max_tokens": 512}, "max_tokens", "at most 511"),
    (COMPLETE, {"max_tokens": 10**400}, "max_tokens", "at most 511"),
    (COMPLETE, {"max_tokens": -1}, "max_tokens", "at least 0"),
    (COMPLETE, {"min_tokens": -1}, "min_tokens", "at least 0"),
    (COMPLETE, {"min_tokens": 5, "max_tokens": 4}, "min_tokens", "length of 4"),
    (COMPLETE, {"min_tokens": 512}, "min_tokens", "length of 511"),
    (COMPLETE, {"max_tokens": math.inf}, "max_tokens", "finite"),
    (COMPLETE, {"temperature": math.nan}, "temperature", "0 to 1000"),
    (COMPLETE, {"temperature": math.inf}, "temperature", "0 to 1000"),
    (COMPLETE, {"temperature": 10**400}, "temperature", "0 to 1000"),
    (COMPLETE, {"temperature": -0.1}, "temperature", "0 to 1000"),
    (COMPLETE, {"temperature": "hot"}, "temperature", "number"),
    (COMPLETE, {"top_p": -0.1}, "top_p", "0 to 1"),
    (COMPLETE, {"top_p": math.nan}, "top_p", "0 to 1"),
    (COMPLETE, {"min_p": 1.5}, "min_p", "0 to 1"),
    (COMPLETE, {"top_k": -2}, "top_k", "from -1"),
    (COMPLETE, {"top_k": 2**31}, "top_k", "2147483647"),
    (COMPLETE, {"logprobs": 65}, "logprobs", "0 to 64"),
    (COMPLETE, {"stop": "x" * 1025}, "stop", "1 to 1024"),
    (COMPLETE, {"stop": ["x"] * 65}, "stop", "at most 64"),
    (COMPLETE, {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids", "0 to"),
    (COMPLETE, {"cache_salt": "x" * 1025}, "cache_salt", "at most 1024"),
    (COMPLETE, {"rid": "two\nlines"}, "rid", "printable"),
    (COMPLETE, {"n": 0}, "n", "1 to 128"),
    (COMPLETE, {"n": 129}, "n", "1 to 128"),
    (COMPLETE, {"n": 128, "prompt": ["a"] * 33}, "n", "at most 4096"),
    (COMPLETE, {"n": 128, "max_tokens": 500, "logprobs": 64}, "logprobs", "at most 2000000"),
    (COMPLETE, {"frequency_penalty": 2.5}, "frequency_penalty", "-2 to 2"),
    (COMPLETE, {"presence_penalty": math.nan}, "presence_penalty", "-2 to 2"),
    (COMPLETE, {"repetition_penalty": 0}, "repetition_penalty", "0.01 to 100"),
    (COMPLETE, {"logit_bias": {5: 101}}, "logit_bias", "-100 to 100"),
    (COMPLETE, {"logit_bias": {5: 1, VOCAB_SIZE: 1}}, "logit_bias", f": {VOCAB_SIZE} is out of"),
    (COMPLETE, {"logit_bias": {"1.5": 1}}, "logit_bias", "integer"),
    (COMPLETE, {"logit_bias": dict.fromkeys(range(4097), "x")}, "logit_bias", "at most 4096"),
    (COMPLETE, {"regex": "a", "ebnf": "b"}, "ebnf", "combined with regex"),
    (COMPLETE, {"regex": "a" * (2**18 + 1)}, "regex", "at most 262144"),
    (COMPLETE, {"regex": "(" * 101}, "regex", "at most 100 levels"),
    (COMPLETE, {"ebnf": "root ::= " + '(")"' * 101}, "ebnf", "at most 100 levels"),
    (COMPLETE, {"json_schema": '{"]":' * 5000}, "json_schema", "at most 100 levels"),
    (COMPLETE, {"json_schema": "{"}, "json_schema", "not valid JSON"),
    (COMPLETE, {"json_schema": "[]"}, "json_schema", "JSON object"),
    (COMPLETE, {"json_schema": {"minimum": math.inf}}, "json_schema", "finite"),
    (COMPLETE, {"choices": []}, "choices", "empty"),
    (COMPLETE, {"choices": ["a"] * 10_001}, "choices", "at most 10000"),
    (COMPLETE, {"custom_params": {"a": 1}}, "custom_params", "needs custom_logit_processor"),
    (COMPLETE, {"custom_logit_processor": "80" * 200}, "custom_logit_processor", "never run"),
    (
        COMPLETE,
        {"custom_logit_processor": "a", "custom_params": {"a": "x" * 2**16}},
        "custom_params",
        "at most 65536",
    ),
    (COMPLETE, {"best_of": 2}, "best_of", "send 1"),
    (COMPLETE, {"temprature": 0}, "temprature", "did you mean temperature?"),
    (COMPLETE, {"maxTokens": 5}, "maxTokens", "did you mean max_tokens?"),
    (COMPLETE, {"use_beam_search": True}, "use_beam_search", "or send false"),
    (COMPLETE, {"bad_words": [""]}, "bad_words", "1 to 256 characters"),
    (COMPLETE, {"bad_words": [" "]}, "bad_words", "no tokens"),
    (COMPLETE, {"bad_words": ["a"] * 513}, "bad_words", "at most 512"),
    (COMPLETE, {"bad_words": [f"{n:0200}" for n in range(11)]}, "bad_words", "4096 tokens"),
    (COMPLETE, {"allowed_token_ids": []}, "allowed_token_ids", "empty"),
    (COMPLETE, {"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids", "0 to"),
    (COMPLETE, {"allowed_token_ids": [1] * 16_385}, "allowed_token_ids", "at most 16384"),
    (COMPLETE, {"stop_regex": "("}, "stop_regex", "not valid"),
    (COMPLETE, {"stop_regex": ["a"] * 33}, "stop_regex", "at most 32"),
    (COMPLETE, {"stop_regex": "a" * 257}, "stop_regex", "1 to 256 characters"),
    (COMPLETE, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    (CHAT, {"truncate_prompt_tokens": 503, "max_tokens": 10}, "truncate_prompt_tokens", "most 502"),
    (COMPLETE, {"prompt_logprobs": -1}, "prompt_logprobs", "0"),
    (COMPLETE, {"guided_regex": "a", "regex": "a"}, "regex", "combined with guided_regex"),
    (COMPLETE, {"structured_outputs": {"structural_tag": "x"}}, "structural_tag", "not supported"),
    (CHAT, {"kv_transfer_params": {"prompt_token_ids": [5]}}, "kv_transfer_params", "leave it out"),
    (CHAT, {"logprob_token_ids": [5]}, "logprob_token_ids", "needs logprobs"),
    (COMPLETE, {"logprobs": 0, "logprob_token_ids": [VOCAB_SIZE]}, "logprob_token_ids", "0 to"),
    (
        CHAT,
        {"echo": True, "n": 128, "messages": [{"role": "assistant", "content": "a" * 2**17}]},
        "echo",
        "at most",
    ),
    (CHAT, {"messages": [{"role": "assistant", "toolCalls": [1]}]}, "toolCalls", "mean tool_calls"),
    (COMPLETE, {"max_new_tokens": 5}, "max_new_tokens", "as max_tokens"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages", "no content"),
    (CHAT, {"messages": []}, "messages", "empty"),
    (CHAT, {"messages": VALID[CHAT]["messages"] * 10_001}, "messages", "at most 10000"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role", "required"),
    (CHAT, {"messages": [{"role": "narrator", "content": "Hi"}]}, "messages", "role"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "image_url"),
    (CHAT, {"max_completion_tokens": 512}, "max_completion_tokens", "context length of 512"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"functions": [{"name": "f"}], "tools": [TOOL]}, "functions", "cannot go with tools"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "must hold"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex", "combined"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "not set"),
    (GENERATE, {"text": None}, "text", "exactly one"),
    (GENERATE, {"temperature": 0}, "temperature", "as sampling_params.temperature"),
    (GENERATE, {"sampling_params": {"seed": 1}}, "seed", "as sampling_params.sampling_seed"),
    (GENERATE, {"input_ids": [5]}, "text", "exactly one"),
    (GENERATE, {"my_own": 1}, "my_own", "not supported"),
    (GENERATE, {**LOGPROBS, "logprob_start_len": 2}, "logprob_start_len", "beyond the prompt"),
    (GENERATE, {**LOGPROBS, "logprob_start_len": -2}, "logprob_start_len", "at least -1"),
    (GENERATE, {**LOGPROBS, "token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob", "0 to"),
    (GENERATE, {**LOGPROBS, "token_ids_logprob": [5] * 1025}, "token_ids_logprob", "at most 1024"),
    (GENERATE, {"sampling_params": [{}, {}]}, "sampling_params", "each of 1 prompts, not 2"),
    (GENERATE, {"sampling_params": [{}] * 1025}, "sampling_params", "at most 1024"),
    (GENERATE, {"sampling_params": [{"top_k": "all"}]}, "sampling_params[0].top_k", "integer"),
    (GENERATE, {"return_routed_experts": True}, "return_routed_experts", "not supported"),
    (GENERATE, {"temp_scaled_logprobs": True}, "temp_scaled_logprobs", "needs return_logprob"),
    (GENERATE, {"priority": 2**31}, "priority", "2147483647"),
    (GENERATE, {"lora_path": ["a", "b"]}, "lora_path", "each of 1 prompts"),
    (GENERATE, {**EMBEDS, "text": "Hi"}, "text", "exactly one"),
    (GENERATE, {**EMBEDS, "input_embeds": []}, "input_embeds", "empty"),
    (GENERATE, {**EMBEDS, "input_embeds": [[]]}, "input_embeds", "empty"),
    (GENERATE, {**EMBEDS, "input_embeds": [[0.5]]}, "input_embeds", f"{WIDTH} numbers, not 1"),
    (GENERATE, {**EMBEDS, "input_embeds": [[0.5], [1, 2]]}, "input_embeds", "one width"),
    (GENERATE, {**EMBEDS, "input_embeds": [[math.nan] * WIDTH]}, "input_embeds", "finite"),
    (GENERATE, {**EMBEDS, "input_embeds": [[1e39] * WIDTH]}, "input_embeds", "finite"),
    (GENERATE, {**EMBEDS, "input_embeds": [[0] * WIDTH] * 512}, "input_embeds", "context length"),
    (GENERATE, {**EMBEDS, **LOGPROBS, "logprob_start_len": 0}, "logprob_start_len", "input_embeds"),
    (
        GENERATE,
        {**EMBEDS, "sampling_params": {"repetition_penalty": 2}},
        "repetition_penalty",
        "input_embeds",
    ),
    (GENERATE, {"sampling_params": {"top_k": "all"}}, "top_k", "integer"),
    (GENERATE, {"sampling_params": {"max_new_tokens": -1}}, "max_new_tokens", "at least 0"),
]


@pytest.mark.parametrize(("path", "wrong", "field", "words"), BAD_REQUESTS)
async def test_bad_input_is_refused_by_name(router, path, wrong, field, words):
    body = json.dumps({**VALID[path], **wrong, "stream": True})
    error = error_of(await router.http.post(path, content=body), 400)
    assert error["param"] == field
    assert field in error["message"]
    assert words in error["message"]
    assert router.cluster.requests == []


@pytest.mark.parametrize(
    "body",
    [b"", b'{"prompt": "Hi"', b"[]", b"\xff", b'{"prompt": "\\ud83d"}', b"[" * 10**5],
    ids=["empty", "cut", "array", "not-utf8", "lone-surrogate", "deep"],
)
async def test_broken_json_is_refused(router, body):
    assert "JSON" in error_of(await router.http.post(COMPLETE, content=body), 400)["message"]


async def test_a_byte_order_mark_is_ignored(router):
    response = await router.http.post(COMPLETE, content=codecs.BOM_UTF8 + b'{"prompt": "Hi"}')
    assert response.status_code == 200


async def test_openais_labels_are_accepted(router):
    await router.post(CHAT, **VALID[CHAT], prompt_cache_key="a", safety_identifier="b")


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [
        (5, 1_200_000, "1100512 JSON values"),
        ([], 100_001, "100000 JSON arrays and objects"),
        ({}, 100_001, "100000 JSON arrays and objects"),
        ("", 200_001, "200000 JSON strings"),
        ("\\", 200_001, "200000 JSON strings"),
    ],
)
async def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(router, item, count, limit):
    unfinished = json.dumps({"prompt": [item] * count})[:-1]
    error = error_of(await router.http.post(COMPLETE, content=unfinished), 400)
    assert f"more than {limit}" in error["message"]


@pytest.mark.parametrize(
    ("options", "blamed_by_worker", "field"),
    [
        ({"regex": "("}, None, "regex"),
        ({"response_format": {"type": "json_object"}}, None, "response_format"),
        ({"custom_logit_processor": "x"}, None, "custom_logit_processor"),
        ({"custom_logit_processor": "x", "regex": "("}, None, "regex"),
        ({"custom_logit_processor": "x", "regex": "a"}, *["custom_logit_processor"] * 2),
    ],
)
async def test_a_workers_refusal_names_the_callers_field(router, options, blamed_by_worker, field):
    router.cluster.script = [errors.InvalidRequest("No good.", blamed_by_worker)]
    response = await router.http.post(CHAT, json={**VALID[CHAT], **options, "n": 2, "stream": True})
    error = error_of(response, 400)
    assert (error["param"], error["message"]) == (field, f"{field}: No good.")


async def test_json_inside_a_string_is_one_value(router):
    await router.post(COMPLETE, prompt="Hi\\", user='[{"a", \\"b"},' * 200_000)


async def test_a_request_that_can_never_fit_the_pool_is_refused(router):
    router.cluster.current_limits = dataclasses.replace(LIMITS, pool_tokens=64)
    await router.post(COMPLETE, prompt=[5] * 60, max_tokens=4)
    for too_long in ({"prompt": [5] * 64}, {"prompt": [5] * 60, "max_tokens": 5}):
        error = error_of(await router.http.post(COMPLETE, json=too_long), 400)
        assert "KV pool of 64 tokens" in error["message"]


@pytest.mark.parametrize("declares_length", [True, False])
async def test_an_oversized_body_gets_413(router, declares_length):
    body = b" " * (MAX_BODY_BYTES + 1)

    async def chunks():
        yield body

    response = await router.http.post(COMPLETE, content=body if declares_length else chunks())
    assert str(MAX_BODY_BYTES) in error_of(response, 413)["message"]


async def test_unknown_models_routes_and_methods_get_the_error_shape(router):
    response = await router.http.post(COMPLETE, json={"prompt": "Hi", "model": "other"})
    assert error_of(response, 404)["param"] == "model"
    error_of(await router.http.get("/v1/models/other"), 404)
    error_of(await router.http.get("/nowhere"), 404)
    error_of(await router.http.get(COMPLETE), 405)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("failure", "status", "retry_after"),
    [(errors.Overloaded, 429, "1"), (errors.Unavailable, 503, "1"), (errors.Aborted, 500, None)],
)
async def test_a_failure_before_the_first_token_is_a_status(
    router, stream, failure, status, retry_after
):
    router.cluster.script = [failure("No luck.")]
    response = await router.http.post(CHAT, json={**VALID[CHAT], "stream": stream})
    assert error_of(response, status)["message"] == "No luck."
    assert response.headers.get("retry-after") == retry_after


@pytest.mark.parametrize("path", VALID)
async def test_a_later_failure_ends_the_stream_with_an_error_event(router, path):
    router.cluster.script = [[5], errors.Unavailable("All gone.")]
    first, *_, last = await router.stream(path, **VALID[path])
    assert "error" not in first
    assert (last["error"]["message"], last["error"]["code"]) == ("All gone.", 503)


async def test_an_answer_that_just_stops_is_not_passed_off_as_complete(router):
    router.cluster.script = [[5]]
    error_of(await router.http.post(COMPLETE, json=VALID[COMPLETE]), 500)


async def test_a_bug_is_logged_and_not_shown_to_the_caller(router, caplog):
    router.cluster.script = [KeyError("inner detail")]
    response = await router.http.post(COMPLETE, json=VALID[COMPLETE])
    assert "inner detail" not in error_of(response, 500)["message"]
    assert "inner detail" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[STALL], [[5], STALL]], ids=["queued", "generating"])
async def test_a_disconnect_aborts_the_work(router, stream, script, caplog):
    cancelled = {"name": "kvrelay_requests_total", "api": "completions", "outcome": "cancelled"}
    before = await router.metric(**cancelled)
    router.cluster.script = script
    call = asyncio.create_task(router.http.post(COMPLETE, json={"prompt": "Hi", "stream": stream}))
    await until(lambda: router.cluster.running == 1)
    assert await router.metric("kvrelay_requests_in_flight") == 1
    call.cancel()
    await until(lambda: router.cluster.running == 0)

    router.cluster.script = [[EOS]]
    await router.post(COMPLETE, prompt="Hi")
    assert await router.metric(**cancelled) == before + 1
    assert await router.metric("kvrelay_requests_in_flight") == 0
    assert caplog.records == []
