"""Requests as real clients write them: each has its meaning, or changes nothing."""

import pytest
from openai.types.chat import ChatCompletion
from tokenizers import Tokenizer

from kvrelay.errors import InvalidRequest
from kvrelay_router.entrypoints.http.openai.requests import ChatBody
from kvrelay_router.entrypoints.http.sglang.generate import GenerateBody
from tests.router.harness import EOS

HI = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
CALL = {"name": "f", "arguments": "{}"}


def request_of(*messages, **fields):
    body = {"messages": list(messages) or [HI], "rid": "same", **fields}
    (request,) = ChatBody.model_validate(body).to_requests()
    return request


@pytest.mark.parametrize(
    "fields",
    [
        {
            "store": True,
            "service_tier": "flex",
            "verbosity": "low",
            "prompt_cache_retention": "24h",
        },
        {"echo": False, "use_beam_search": False, "length_penalty": 1.0, "bad_words": []},
        {"stop": [""], "functions": [], "function_call": "auto", "my_trace": {"id": 1}},
        {"stream_options": {"include_obfuscation": True}},
        {"messages": [HI | {"id": "m1", "reasoning": {"own": 1}, "context": "a"}]},
        {"messages": [HI | {"content": [{"type": "text", "text": "Hi", "cache_control": {}}]}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_harmless_changes_nothing(fields):
    assert request_of(**fields) == request_of()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"content": "a", "reasoning": "b"}, {"content": "a", "reasoning_content": "b"}),
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        ({"function_call": CALL}, {"tool_calls": [{"id": "function0", "function": CALL}]}),
    ],
)
def test_other_forms_of_an_assistants_message(theirs, ours):
    role = {"role": "assistant"}
    assert request_of(HI, role | theirs) == request_of(HI, role | ours)


def test_functions_are_tools_of_which_one_is_called():
    result = {"role": "function", "name": "f", "content": "1"}
    older = request_of(HI, result, functions=[{"name": "f"}, {"name": "g"}])
    result |= {"role": "tool", "tool_call_id": "function0"}
    assert older == request_of(HI, result, tools=TOOLS, parallel_tool_calls=False)
    named = request_of(functions=[{"name": "f"}, {"name": "g"}], function_call={"name": "g"})
    assert named == request_of(tools=TOOLS, tool_choice=TOOLS[1])


def test_allowed_tools_leave_the_others_out():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    expected = request_of(tools=TOOLS[1:], tool_choice="required")
    assert request_of(tools=TOOLS, tool_choice=choice) == expected


@pytest.mark.parametrize(
    ("name", "ours", "value"),
    [
        ("json", "json_schema", {"type": "integer"}),
        ("regex", "regex", "a+"),
        ("choice", "choices", ["a", "b"]),
        ("grammar", "ebnf", 'root ::= "a"'),
    ],
)
def test_vllms_names_for_structured_output(name, ours, value):
    grammar = request_of(**{ours: value}).grammar
    assert grammar and request_of(structured_outputs={name: value}).grammar == grammar
    assert request_of(**{f"guided_{name}": value}).grammar == grammar


def test_reasoning_effort_and_a_top_p_of_zero():
    request = request_of(reasoning_effort="high", top_p=0)
    assert request.prompt.reasoning_effort == "high"
    assert 0 < request.sampling["top_p"] < 1e-6


def test_a_logprob_start_without_logprobs_asks_for_none():
    body = {"text": "Hi", "logprob_start_len": 0, "return_logprob": False}
    assert GenerateBody.model_validate(body).to_requests()[0].logprobs is None


@pytest.mark.asyncio(loop_scope="module")
async def test_a_request_with_functions_gets_a_function_call(router, tokenizer_folder):
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    router.cluster.script = [*([token] for token in tokenizer.encode(text).ids), [EOS]]
    body = {"messages": [HI], "functions": [{"name": "f"}]}

    reply = ChatCompletion.model_validate(await router.post("/v1/chat/completions", **body))
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.model_dump() == {"name": "f", "arguments": '{"a": 1}'}
    choices = [event["choices"][0] for event in await router.stream("/v1/chat/completions", **body)]
    parts = [each["delta"]["function_call"] for each in choices if "function_call" in each["delta"]]
    assert "".join(part["arguments"] for part in parts) == '{"a": 1}'
    assert (parts[0]["name"], choices[-1]["finish_reason"]) == ("f", "function_call")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("do_sample", False),
        ("num_return_sequences", 2),
        ("include_reasoning", False),
        ("top_n_sigma", 1),
        ("thinking_budget", 0),
        ("max_thinking_tokens", 5),
        ("min_dynamic_patch", 2),
        ("max_dynamic_patch", 2),
        ("logprob_token_ids", [1]),
        ("media_io_kwargs", {"video": {"num_frames": 2}}),
    ],
)
def test_another_servers_option_that_changes_the_answer_is_refused(name, value):
    with pytest.raises(InvalidRequest, match=name):
        request_of(**{name: value})
