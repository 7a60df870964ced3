"""Tool calls and reasoning, given exact tokens, as the real clients see them."""

import json

import grpc
import openai
import pytest
import pytest_asyncio
import tokenizers

from kvrelay.errors import InvalidRequest
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.core.chat import (
    MAX_ARGUMENTS_CHARACTERS,
    MAX_SCHEMA_DEPTH,
    MAX_TOOLS,
    MAX_TOOLS_CHARACTERS,
)
from kvrelay_router.core.request import MAX_EARLIER_CALLS
from kvrelay_router.parsers.tool_call_parser import HERMES
from tests.router.harness import EOS, MODEL_NAME, STALL, running_router, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Weather?"}]
TEMPLATE = (
    "{% for m in messages %}({{ m.role }}){{ m.reasoning_content }}{{ m.content }}{% endfor %}"
)
PARIS, ZURICH = ("weather", '{"city": "Paris"}'), ("weather", '{"city": "Zürich 🌧"}')
REPLY = (
    f"<think>\nTwo cities.\n</think>\n\nLooking.\n{HERMES.write(*PARIS)}\n{HERMES.write(*ZURICH)}"
)


def tool(name="weather", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def earlier_calls(arguments, count=1):
    call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
    return {"messages": [*ASK, {"role": "assistant", "tool_calls": [call] * count}]}


def nested(depth):
    return {"properties": nested(depth - 1)} if depth > 1 else {}


@pytest.fixture(scope="module")
def folder(tokenizer_folder, tmp_path_factory):
    """SmolLM2's tokenizer, with markers that are special tokens, and a template of our own."""
    folder = tmp_path_factory.mktemp("markers")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>", "</think>", *HERMES.markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "custom.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(folder):
    flags = {"chat_template": str(folder / "custom.jinja"), "reasoning_parser": "qwen3"}
    async with running_router(folder, **flags) as router:
        yield router


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def completions(shared_router):
    url = f"http://127.0.0.1:{shared_router.settings.port}/v1"
    async with openai.AsyncOpenAI(
        base_url=url, api_key="none", max_retries=0, timeout=30
    ) as client:
        yield client.chat.completions


@pytest.fixture
def say(router, tokenizer):
    def say(text, *, per_update=1, ending=(EOS,)):
        ids = tokenizer.encode(text).ids
        updates = [ids[start : start + per_update] for start in range(0, len(ids), per_update)]
        router.cluster.script = [*updates, ending if ending is STALL else list(ending)]

    return say


@pytest.fixture
def ask(completions):
    """The choices of a request, which must be the same streamed and not."""

    async def ask(**fields):
        request = {"model": MODEL_NAME, "messages": ASK, "tools": [tool()], **fields}
        whole = await completions.create(**request)
        async with completions.stream(**request) as stream:
            await stream.until_done()
            streamed = stream.current_completion_snapshot
        assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
        return streamed.choices

    return ask


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, calls, choice.finish_reason


def last_prompt(router, tokenizer):
    return tokenizer.decode(router.cluster.requests[-1].prompt, skip_special_tokens=False)


@pytest.mark.parametrize("per_update", [1, 7, 1000])
async def test_each_choice_has_its_reasoning_content_and_calls(say, ask, per_update):
    say(REPLY, per_update=per_update)
    choices = await ask(n=2)
    expected = ("Two cities.", "Looking.", [PARIS, ZURICH], "tool_calls")
    assert list(map(summary, choices)) == [expected, expected]
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4


async def test_a_reply_of_only_calls_has_null_content(router, say):
    say(HERMES.write(*PARIS))
    [choice] = (await router.post(CHAT, messages=ASK, tools=[tool()]))["choices"]
    function = {"name": "weather", "arguments": PARIS[1]}
    call = {
        "id": choice["message"]["tool_calls"][0]["id"],
        "type": "function",
        "function": function,
    }
    assert choice["message"] == {"role": "assistant", "content": None, "tool_calls": [call]}


async def test_arguments_stream_and_parse_when_the_last_token_closes_the_call(
    router, say, tokenizer
):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}'
    assert tokenizer.encode(text).tokens[-1].endswith("}}")
    say(text, ending=STALL)
    length = len(tokenizer.encode(text).ids)
    events = await router.stream(CHAT, messages=ASK, tools=[tool()], max_tokens=length)
    parts = [part for each in events for part in each["choices"][0]["delta"].get("tool_calls", ())]
    assert len(parts) > 3
    assert ["id" in part for part in parts] == [True] + [False] * (len(parts) - 1)
    assert json.loads("".join(part["function"]["arguments"] for part in parts)) == {"city": "Paris"}


async def test_a_call_that_is_cut_short_keeps_its_text_and_says_why(say, ask, tokenizer):
    say(HERMES.write(*PARIS))
    [choice] = await ask(stop="Paris")
    assert summary(choice) == (None, None, [("weather", '{"city": "')], "stop")
    [choice] = await ask(max_tokens=len(tokenizer.encode('<tool_call>\n{"name').ids))
    assert summary(choice) == (None, '<tool_call>\n{"name', [], "length")


async def test_without_parallel_calls_the_work_stops_after_the_first(router, say, ask):
    say(REPLY, per_update=1000, ending=STALL)
    [choice] = await ask(parallel_tool_calls=False)
    assert summary(choice)[2:] == ([PARIS], "tool_calls")
    await until(lambda: router.cluster.running == 0)


async def test_a_choice_of_none_shows_no_tools_and_reads_no_calls(router, say, ask, tokenizer):
    say(HERMES.write(*PARIS))
    [choice] = await ask(tool_choice="none")
    assert summary(choice)[2:] == ([], "stop")
    assert last_prompt(router, tokenizer) == "(user)Weather?"


async def test_reasoning_can_stay_in_the_content_or_come_at_once(router, say, ask):
    text = "<think>One, two.</think>Three."
    say(text)
    [choice] = await ask(extra_body={"separate_reasoning": False})
    assert summary(choice) == (None, text, [], "stop")
    events = await router.stream(CHAT, messages=ASK, stream_reasoning=False)
    thoughts = [event["choices"][0]["delta"].get("reasoning_content") for event in events]
    assert list(filter(None, thoughts)) == ["One, two."]


async def test_an_accumulated_reply_can_be_sent_back_with_results(router, say, ask, tokenizer):
    say(REPLY)
    [choice] = await ask(tools=[tool(strict=True)])
    calls = choice.message.tool_calls
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in calls]
    await ask(messages=[*ASK, choice.message.model_dump(), *results])
    prompt = last_prompt(router, tokenizer)
    assert f"(assistant)Two cities.Looking.\n{HERMES.write(*PARIS)}\n" in prompt
    assert prompt.count("Rain.") == 2


async def test_a_continued_message_gives_only_what_is_new(router, say, tokenizer):
    say(" on.</think>Sun.")
    messages = [*ASK, {"role": "assistant", "content": "<think>I go"}]
    reply = await router.post(
        CHAT, messages=messages, continue_final_message=True, add_generation_prompt=False
    )
    assert last_prompt(router, tokenizer) == "(user)Weather?(assistant)<think>I go"
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" on.", "Sun.")


async def test_workers_get_a_grammar_that_can_think_and_end(router, tokenizer):
    closer = f"<[{tokenizer.token_to_id('</think>')}]>"
    for fields in ({"tools": [tool()], "tool_choice": "required"}, {"regex": "a+"}):
        await router.post(CHAT, messages=ASK, ignore_eos=True, **fields)
        sampling = router.cluster.requests[-1].sampling
        assert closer in sampling.grammar.text
        assert EOS in sampling.stop_token_ids
    await router.post(CHAT, messages=ASK, tools=[tool()])
    assert router.cluster.requests[-1].sampling.grammar is None


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"tools": [tool(f"f{n}") for n in range(MAX_TOOLS + 1)]}, "tools", str(MAX_TOOLS)),
        ({"tools": [tool(description="x" * MAX_TOOLS_CHARACTERS)]}, "tools", "characters as JSON"),
        ({"tools": [tool(parameters=nested(MAX_SCHEMA_DEPTH + 1))]}, "tools", "nest at most"),
        ({"tools": [tool(parameters={"type": "array"})]}, "tools", 'the type "object"'),
        ({"tools": [tool('a"b')]}, "tools", "letters, digits"),
        ({"tools": [tool(), tool()]}, "tools", "its own name"),
        ({"tools": [{**tool(), "type": "custom"}]}, "tools[0].type", "function"),
        ({"tool_choice": "required"}, "tool_choice", "tools is empty"),
        ({"tools": [tool()], "tool_choice": tool("other")}, "tool_choice", "not in tools"),
        ({"tools": [tool()], "tool_choice": "any"}, "tool_choice", "'required'"),
        (earlier_calls(" " * (MAX_ARGUMENTS_CHARACTERS + 1)), "messages", "characters"),
        (earlier_calls("", MAX_EARLIER_CALLS + 1), "messages", f"{MAX_EARLIER_CALLS} tool calls"),
        ({"messages": [{**ASK[0], "tool_call_id": "1"}]}, "messages", "only the role tool"),
        ({"messages": [{**ASK[0], "reasoning_content": "x"}]}, "messages", "only the assistant"),
        ({"continue_final_message": True}, "continue_final_message", "last message"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "opposite"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_bad_chat_is_refused_by_name(router, fields, param, complaint):
    response = await router.http.post(CHAT, json={"messages": ASK, **fields})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert complaint in error["message"]
    assert not router.cluster.requests


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"tools": [tool(strict=True)]}, "tools"),
        ({"tools": [tool()], "tool_choice": "required", "regex": "a"}, "regex"),
        ({"tools": [tool()], "tool_choice": "required"}, "tools"),
        ({"tools": [tool()], "regex": "a"}, "regex"),
        ({"tools": [tool(strict=True)], "regex": "a"}, "regex or tools"),
        ({"tools": [tool(strict=True)], "tool_choice": "none", "regex": "a"}, "regex"),
    ],
)
async def test_a_broken_grammar_names_each_field_that_it_holds(router, fields, blamed):
    router.cluster.script = [InvalidRequest("It is broken.")]
    response = await router.http.post(CHAT, json={"messages": ASK, **fields})
    error = response.json()["error"]
    assert (error["message"], error["param"]) == (f"{blamed}: It is broken.", blamed.split()[0])


async def over_grpc(router, **chat):
    request = pb.GenerateRequest(chat={"messages": ASK, **chat})
    stub = inference_pb2_grpc.InferenceStub(router.channel)
    return [response async for response in stub.Generate(request)]


async def test_grpc_has_the_same_prompt_and_parts(router, say):
    say(REPLY, per_update=3)
    schema = nested(MAX_SCHEMA_DEPTH - 1) | {"title": "x"}
    result = {"role": "tool", "tool_call_id": "1", "content": "Rain."}
    history = earlier_calls({"city": "Paris"})["messages"]
    await router.post(CHAT, messages=[*history, result], tools=[tool(parameters=schema)])
    call = {"id": "1", "name": "weather", "arguments_json": PARIS[1]}
    responses = await over_grpc(
        router,
        messages=[*ASK, {"role": "assistant", "tool_calls": [call]}, result],
        tools=[{"name": "weather", "parameters_json": json.dumps(schema)}],
    )
    over_http, over_rpc = router.cluster.requests
    assert over_rpc.prompt == over_http.prompt

    assert "".join(response.reasoning_content for response in responses) == "Two cities."
    assert "".join(response.text for response in responses) == "Looking."
    calls = [["", ""], ["", ""]]
    for part in (part for response in responses for part in response.tool_calls):
        calls[part.index][0] += part.name
        calls[part.index][1] += part.arguments_json
    assert list(map(tuple, calls)) == [PARIS, ZURICH]
    assert responses[-1].finish.reason == pb.Finish.REASON_TOOL_CALLS


@pytest.mark.parametrize(
    ("chat", "complaint"),
    [
        ({"tools": [{"name": "f", "parameters_json": "{"}]}, "tools.parameters_json is not valid"),
        ({"tools": [{"name": "f", "parameters_json": "[" * 10_000}]}, "nest at most"),
        ({"tools": [{}] * (MAX_TOOLS + 1)}, f"at most {MAX_TOOLS} functions"),
        ({"tool_choice": {"mode": "MODE_REQUIRED"}}, "tools is empty"),
        ({"tool_choice": {"mode": 9}}, "tool_choice has a mode"),
        ({"messages": [{"tool_calls": [{}] * (MAX_EARLIER_CALLS + 1)}]}, "tool calls"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_bad_chat_is_refused_over_grpc(router, chat, complaint):
    with pytest.raises(grpc.aio.AioRpcError, match=complaint) as raised:
        await over_grpc(router, **chat)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
