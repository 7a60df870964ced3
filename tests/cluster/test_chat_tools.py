"""Calls that a grammar enforces, from the real model through real clients."""

import json

import grpc
import jsonschema
import openai
import pytest

from kvrelay.v1 import inference_pb2, inference_pb2_grpc

QUESTION = [{"role": "user", "content": "What will the weather be in Paris in 3 days?"}]
SCHEMAS = {
    "forecast": {
        "type": "object",
        "$defs": {"City": {"type": "string", "maxLength": 20}},
        "properties": {
            "city": {"$ref": "#/$defs/City"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
        },
        "required": ["city", "days"],
        "additionalProperties": False,
    },
    "set_lamp": {
        "type": "object",
        "properties": {"state": {"enum": ["on", "off"]}},
        "required": ["state"],
        "additionalProperties": False,
    },
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ASKING = {"model": "default", "tools": TOOLS, "temperature": 0, "max_tokens": 100}


@pytest.fixture
def completions(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions


def only_call(completion):
    [choice] = completion.choices
    assert choice.finish_reason == "tool_calls"
    [call] = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    return call.function.name, call.function.arguments


def test_a_required_call_is_valid_and_its_result_can_be_answered(completions):
    request = {**ASKING, "tool_choice": "required", "parallel_tool_calls": False}
    whole = completions.create(messages=QUESTION, **request)
    with completions.stream(messages=QUESTION, **request) as stream:
        assert only_call(stream.get_final_completion()) == only_call(whole)

    reply = whole.choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Snow."}
    request = {**ASKING, "tool_choice": "none", "max_tokens": 4}
    [choice] = completions.create(messages=[*QUESTION, reply, result], **request).choices
    assert choice.message.content
    assert choice.message.tool_calls is None


def test_a_named_tool_is_called_against_the_models_wish_over_http_and_grpc(served, completions):
    named = {"type": "function", "function": {"name": "set_lamp"}}
    name, arguments = only_call(completions.create(messages=QUESTION, tool_choice=named, **ASKING))
    assert name == "set_lamp"

    tools = [{"name": name, "parameters_json": json.dumps(each)} for name, each in SCHEMAS.items()]
    request = inference_pb2.GenerateRequest(
        chat={"messages": QUESTION, "tools": tools, "tool_choice": {"name": "set_lamp"}},
        sampling={"temperature": 0, "max_new_tokens": 100},
    )
    with grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
        responses = list(inference_pb2_grpc.InferenceStub(channel).Generate(request, timeout=120))
    parts = [part for response in responses for part in response.tool_calls]
    assert (parts[0].name, "".join(part.arguments_json for part in parts)) == (name, arguments)
    assert responses[-1].finish.reason == inference_pb2.Finish.REASON_TOOL_CALLS


def test_a_schema_that_cannot_be_enforced_is_refused_as_the_fault_of_tools(completions):
    function = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/Missing"}}}}
    request = {**ASKING, "tools": [{"type": "function", "function": function}]}
    with pytest.raises(openai.BadRequestError, match="Missing") as raised:
        completions.create(messages=QUESTION, tool_choice="required", **request)
    assert raised.value.param == "tools"
