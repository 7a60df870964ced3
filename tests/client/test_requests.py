import pytest

from kvrelay.client.options import Options, merge_options
from kvrelay.client.requests import FIELDS, generate_request
from kvrelay.errors import InvalidRequest
from kvrelay.v1.inference_pb2 import Chat, GenerateRequest

MESSAGES = [{"role": "user", "content": "Hello"}]


def written(prompt="Hello", **options):
    return generate_request(prompt, merge_options(options))


def test_each_option_reaches_its_field():
    same_name = {
        "max_new_tokens": 0,
        "min_new_tokens": 2,
        "stop_token_ids": [3],
        "ignore_eos": True,
        "temperature": 0,
        "top_k": -1,
        "top_p": 0.5,
        "min_p": 0.25,
        "frequency_penalty": 0.1,
        "presence_penalty": 0.2,
        "repetition_penalty": 1.3,
    }
    request = written(
        MESSAGES,
        **same_name,
        stop="the end",
        sampling_seed=-1,
        logit_bias={7: -100},
        custom_logit_processor="ban",
        custom_params={"token": 4},
        json_schema={"type": "object"},
        top_logprobs_num=5,
        token_ids_logprob=[8, 9],
        logprob_start_len=0,
        skip_special_tokens=False,
        spaces_between_special_tokens=True,
        no_stop_trim=True,
        chat_template_kwargs={"enable_thinking": False},
        model="smol",
        rid="mine",
        cache_salt="salt",
    )
    assert request == GenerateRequest(
        chat={"messages": MESSAGES, "template_kwargs": {"enable_thinking": False}},
        sampling={
            **same_name,
            "n": 1,
            "stop": ["the end"],
            "seed": 2**64 - 1,
            "logit_bias": {7: -100},
            "logit_processor": {"name": "ban", "parameters_json": '{"token": 4}'},
        },
        constraint={"json_schema": '{"type": "object"}'},
        logprobs={"top": 5, "token_ids": [8, 9], "prompt_start": 0},
        text_options={
            "keep_special_tokens": True,
            "spaces_between_special_tokens": True,
            "keep_stop": True,
        },
        model="smol",
        request_id="mine",
        cache_salt="salt",
    )


def test_openais_messages_and_tools_are_reshaped():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    parts = [{"type": "text", "text": "Add"}, {"type": "text", "text": " one."}]
    request = written(
        [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        tools=[{"type": "function", "function": {"name": "add", "parameters": {}, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "add"}},
        parallel_tool_calls=False,
        separate_reasoning=False,
    )
    sent_call = {"id": "1", "name": "add", "arguments_json": '{"a": 1}'}
    assert request.chat == Chat(
        messages=[
            {"role": "user", "content": "Add one."},
            {"role": "assistant", "tool_calls": [sent_call]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        tools=[{"name": "add", "parameters_json": "{}", "strict": True}],
        tool_choice={"name": "add"},
        single_tool_call=True,
        reasoning_in_text=True,
    )


def test_every_declared_option_has_a_field():
    declared = merge_options(dict.fromkeys(Options.__optional_keys__, 1))
    assert declared.keys() - {"timeout"} == FIELDS.keys()


def test_options_that_ask_for_no_logprobs_get_none():
    off = {"return_logprob": False, "top_logprobs_num": 0, "logprob_start_len": -1}
    assert not written(**off, token_ids_logprob=[]).HasField("logprobs")
    assert written(return_logprob=True).HasField("logprobs")


def test_later_options_win_under_either_name_unless_they_are_none():
    assert merge_options(
        {"max_new_tokens": 1, "seed": 2}, {"max_tokens": 3, "sampling_seed": None}
    ) == {
        "max_new_tokens": 3,
        "sampling_seed": 2,
    }


@pytest.mark.parametrize(
    ("prompt", "options", "blamed"),
    [
        ("Hello", {"temprature": 0}, "temprature"),
        ("Hello", {"n": 2}, "n"),
        ("Hello", {"max_new_tokens": -1}, "max_new_tokens"),
        ("Hello", {"top_p": "high"}, "top_p"),
        ("Hello", {"sampling_seed": "%d"}, "sampling_seed"),
        ("Hello", {"logit_bias": [5]}, "logit_bias"),
        ("Hello", {"json_schema": {"enum": {1, 2}}}, "json_schema"),
        ("Hello", {"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf"),
        ("Hello", {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        (MESSAGES, {"tool_choice": "add"}, "tool_choice"),
        (MESSAGES, {"tools": [{"type": "web_search"}]}, "tools"),
        (MESSAGES, {"tools": ["add"]}, "tools"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "prompt"),
        (["one", "two"], {}, "prompt"),
        ([-1], {}, "prompt"),
        (None, {}, "prompt"),
        (b"Hello", {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([{"role": "user", "contents": "Hello"}], {}, "prompt"),
    ],
)
def test_what_cannot_be_sent_is_refused_by_name(prompt, options, blamed):
    with pytest.raises(InvalidRequest, match=blamed) as refusal:
        written(prompt, **options)
    assert refusal.value.param == blamed


def test_a_reply_from_openais_client_can_be_sent_back():
    function = {"name": "f", "arguments": "{}"}
    plain = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    call = {"id": "1", "index": 0, "function": {**function, "parsed_arguments": {}}}
    echoed = {**plain, "tool_calls": [call], "annotations": [], "parsed": {}, "refusal": None}
    assert generate_request([echoed], {}) == generate_request([plain], {})
    with pytest.raises(InvalidRequest, match="annotations"):
        generate_request([{**plain, "annotations": [{"type": "url_citation"}]}], {})
