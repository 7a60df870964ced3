"""`/v1/messages`, through Anthropic's client, and against its types."""

import json

import anthropic
import pytest
import pytest_asyncio
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from kvrelay.errors import Overloaded, Unavailable
from tests.router.harness import LIMITS, MODEL_NAME, ROUTE

pytestmark = pytest.mark.asyncio(loop_scope="module")

HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": MODEL_NAME, "max_tokens": 200, "messages": HI}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
CALL = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich 🌧", "days": 2}}\n</tool_call>'
)
EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(shared_router):
    http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    url = str(shared_router.http.base_url)
    async with anthropic.AsyncAnthropic(
        base_url=url, api_key="none", max_retries=0, timeout=30, http_client=http
    ) as client:
        yield client


def without_ids(message):
    ids = {"id": True, "content": {"__all__": {"id"}}}
    return message.model_dump(exclude=ids, exclude_none=True)


async def both_ways(client, router, **fields):
    """The message, which is valid, and the same as the SDK makes of a valid stream."""
    body = ASK | fields
    whole = Message.model_validate(await router.post("/v1/messages", **body), strict=True)
    async with client.messages.stream(**body) as stream:
        assert without_ids(await stream.get_final_message()) == without_ids(whole)
    raw = await router.http.post("/v1/messages", json=body | {"stream": True})
    outline = []
    for text in raw.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.removeprefix("event: ").split("\ndata: ")
        event = EVENT.validate_python(json.loads(data), strict=True)
        assert event.type == name
        if name == "content_block_delta":
            assert outline[-1] == ("content_block_start", event.index)
        else:
            outline.append((name, getattr(event, "index", None)))
    indices = range(len(whole.content))
    blocks = [(f"content_block_{edge}", index) for index in indices for edge in ("start", "stop")]
    assert outline == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    return whole


@pytest.mark.parametrize("step", [1, 3, 7, 1000])
async def test_blocks_keep_their_order_streamed_or_not(client, router, say, step):
    ids = say(f"<think>\nHm.\n</think>\n\nLooking 🌧.\n{CALL}\n{CALL}\nDone.", step)
    message = await both_ways(client, router, tools=TOOLS)
    thinking, before, first, second, after = message.content
    assert (thinking.thinking, before.text, after.text.strip()) == ("Hm.", "Looking 🌧.", "Done.")
    assert first.input == second.input == {"city": "Zürich 🌧", "days": 2}
    assert (first.name, message.stop_reason) == ("weather", "tool_use")
    assert first.id != second.id
    usage, prompt = message.usage, router.cluster.requests[0].prompt
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (ROUTE.cached_tokens, len(ids))
    assert usage.input_tokens + usage.cache_read_input_tokens == len(prompt)
    counted = await client.messages.count_tokens(model=MODEL_NAME, messages=HI, tools=TOOLS)
    assert counted.input_tokens == len(prompt)


@pytest.mark.parametrize(
    ("said", "fields", "text", "stop"),
    [
        ("one two", {}, "one two", ("end_turn", None)),
        ("", {}, "", ("end_turn", None)),
        ("one two", {"max_tokens": 1}, "one", ("max_tokens", None)),
        ("one two", {"stop_sequences": [" tw"]}, "one", ("stop_sequence", " tw")),
    ],
)
async def test_stop_reasons(client, router, say, said, fields, text, stop):
    say(said)
    message = await both_ways(client, router, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, *stop)


async def test_text_that_a_stop_string_held_back_stays_after_its_call(client, router, say):
    say(f"Look.\n{CALL}\nDone.")
    message = await both_ways(client, router, tools=TOOLS, stop_sequences=[f"{CALL}\nDone.X"])
    assert [block.type for block in message.content] == ["text", "tool_use", "text"]


async def test_max_tokens_past_the_context_runs_to_its_end(client, say):
    say(" a" * LIMITS.context_length, 100)
    message = await client.messages.create(**ASK | {"max_tokens": 32000})
    assert message.stop_reason == "model_context_window_exceeded"


async def test_a_call_that_is_cut_short_keeps_its_complete_arguments(client, router, say):
    ids = say(CALL.partition("ays")[0], ending=())
    message = await both_ways(client, router, tools=TOOLS, max_tokens=len(ids))
    assert (message.content[0].input, message.stop_reason) == ({"city": "Zürich 🌧"}, "max_tokens")


async def test_a_finished_call_whose_arguments_are_not_json_is_an_error(client, say):
    say('<tool_call>\n{"name": "weather", "arguments": {"days": 1, "city": "\\d"}}\n</tool_call>')
    with pytest.raises(anthropic.InternalServerError, match="arguments for weather are not JSON"):
        await client.messages.create(**ASK, tools=TOOLS)


async def test_a_reply_sent_back_makes_the_prompt_of_the_same_chat(client, router, say):
    say(f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}")
    async with client.messages.stream(**ASK, tools=TOOLS) as stream:
        reply = await stream.get_final_message()
    use = reply.content[-1]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "No", "is_error": True}
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    messages = [
        *HI,
        *HI,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
    ]
    await client.messages.create(
        **ASK | {"messages": messages}, system=[cached], tools=TOOLS, metadata={"user_id": "u"}
    )
    call = {"id": use.id, "function": {"name": "weather", "arguments": json.dumps(use.input)}}
    said = {"content": "Looking.", "reasoning_content": "Hm.", "tool_calls": [call]}
    await router.post(
        "/v1/chat/completions",
        tools=[{"function": {"name": "weather", "parameters": SCHEMA}}],
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi\nHi"},
            {"role": "assistant", **said},
            {"role": "tool", "tool_call_id": use.id, "content": "Error:\nNo"},
            {"role": "user", "content": "So?"},
        ],
    )
    _, ours, chat = router.cluster.requests
    assert ours.prompt == chat.prompt


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"thinking": {"type": "disabled"}}, "(user)Hi(assistant)<think>\n\n</think>\n\n"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "(user)Hi(assistant)"),
        ({"output_config": {"effort": "low"}}, "[low](user)Hi(assistant)"),
        ({"messages": [*HI, {"role": "assistant", "content": "Oh"}]}, "(user)Hi(assistant)Oh"),
        ({"tools": TOOLS, "tool_choice": {"type": "none"}}, "(user)Hi(assistant)"),
    ],
)
async def test_options_reach_the_template(client, last_prompt, fields, prompt):
    await client.messages.create(**ASK | fields)
    assert last_prompt() == prompt


async def test_options_reach_the_sampler(client, router):
    output = {"format": {"type": "json_schema", "schema": SCHEMA}}
    await client.messages.create(**ASK, output_config=output, extra_body={"top_k": 3, "seed": 5})
    await client.messages.create(**ASK, tools=TOOLS, tool_choice={"type": "any"})
    formatted, forced = (request.sampling for request in router.cluster.requests)
    assert (formatted.top_k, formatted.seed) == (3, 5)
    assert "city" in repr(formatted.grammar)
    assert "weather" in repr(forced.grammar)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 2}, "n:"),
        ({"temprature": 1}, "temprature"),
        ({"container": "c"}, "container"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        ({"messages": [{"role": "user", "content": []}]}, "messages"),
    ],
)
async def test_what_is_not_supported_is_refused_by_name(client, fields, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await client.messages.create(**ASK, extra_body=fields)
    error = ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error"
    assert named in error.message


async def test_failures_have_anthropics_types(client, router):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await client.messages.count_tokens(model="other", messages=HI)
    router.cluster.script = [Overloaded("Full.")]
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        await client.messages.create(**ASK, stream=True)
    router.cluster.script = [[100], Unavailable("Gone.")]
    stream = await client.messages.create(**ASK, stream=True)
    with pytest.raises(anthropic.APIStatusError) as failure:
        _ = [event async for event in stream]
    assert failure.value.body["error"] == {"type": "overloaded_error", "message": "Gone."}


async def test_a_prompt_past_the_context_is_refused_in_anthropics_words(router):
    body = {"messages": [{"role": "user", "content": "word " * 600}], "max_tokens": 1}
    response = await router.http.post("/v1/messages", json=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("prompt is too long: ")
