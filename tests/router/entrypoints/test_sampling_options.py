"""Every declared sampling option, through each API: its range, its default and its help."""

import pytest

from kvrelay.client.requests import generate_request
from kvrelay.core.sampling_params import SAMPLING_OPTIONS
from kvrelay.errors import InvalidRequest
from kvrelay_router.entrypoints.grpc.convert import read_request
from kvrelay_router.entrypoints.http.openai.requests import ChatBody, CompletionBody
from kvrelay_router.entrypoints.http.sglang.generate import GenerateBody, GenerateSampling

pytestmark = pytest.mark.parametrize("name", SAMPLING_OPTIONS)

HELLO = [{"role": "user", "content": "Hello"}]
APIS = {
    "completions": lambda sent: CompletionBody(prompt="Hello", **sent).to_requests()[0],
    "chat": lambda sent: ChatBody(messages=HELLO, **sent).to_requests()[0],
    "generate": lambda sent: GenerateBody(text="Hello", sampling_params=sent).to_requests()[0],
    "client": lambda sent: read_request(generate_request("Hello", sent)),
}


@pytest.mark.parametrize("api", APIS)
def test_the_option_is_read_only_if_it_is_sent(name, api):
    option = SAMPLING_OPTIONS[name]
    assert APIS[api]({name: option.type(option.high)}).sampling[name] == option.high
    assert name not in APIS[api]({}).sampling


@pytest.mark.parametrize("api", APIS)
def test_a_value_out_of_range_is_refused_by_name(name, api):
    option = SAMPLING_OPTIONS[name]
    for value in (option.low - 1, option.high + 1):
        with pytest.raises(InvalidRequest, match=name) as refusal:
            APIS[api]({name: value})
        assert refusal.value.param == name


@pytest.mark.parametrize("body", [CompletionBody, ChatBody, GenerateSampling])
def test_the_schema_states_the_help_and_the_range(name, body):
    option, schema = SAMPLING_OPTIONS[name], body.model_json_schema()["properties"][name]
    low = schema["minimum"]
    assert (low, schema["maximum"]) == (option.low, option.high)
    assert schema["description"].startswith(option.help)
