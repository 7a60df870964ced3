"""The Python clients against the real model."""

import json
import statistics
from pathlib import Path

import pytest

import kvrelay
from kvrelay.errors import Busy

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SAMPLING = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "max_tokens": 12}


@pytest.fixture
def client(served):
    with kvrelay.Client(served.grpc_target, timeout=120) as client:
        yield client


async def test_both_clients_and_http_give_the_same_answer(served, client):
    body = {"messages": QUESTION, **SAMPLING, "logprobs": True}
    [choice] = served.http.post("/v1/chat/completions", json=body).json()["choices"]
    blocking = client.chat(QUESTION, **SAMPLING, return_logprob=True)
    async with kvrelay.AsyncClient(served.grpc_target, timeout=120) as async_client:
        awaited = await async_client.generate(QUESTION, SAMPLING, return_logprob=True)

    assert blocking.text == awaited.text == choice["message"]["content"]
    assert blocking.logprobs == awaited.logprobs
    assert [token.logprob for token in blocking.logprobs] == [
        entry["logprob"] for entry in choice["logprobs"]["content"]
    ]


def test_the_answers_of_one_request_are_kept_apart(served, client):
    answers = client.sample("Once upon a time", SAMPLING, n=3)
    body = {"prompt": "Once upon a time", **SAMPLING, "n": 3}
    choices = served.http.post("/v1/completions", json=body).json()["choices"]

    assert [(answer.index, answer.text) for answer in answers] == [
        (choice["index"], choice["text"]) for choice in choices
    ]
    assert len({answer.text for answer in answers}) == 3


def test_scoring_an_answer_gives_the_logprobs_that_it_was_sampled_with(client):
    prompt = client.tokenize("Once upon a time")
    answer = client.generate(prompt, SAMPLING, return_logprob=True)
    score = client.score(
        prompt + answer.output_ids, logprob_start_len=len(prompt), token_ids_logprob=[7]
    )

    sampled = [token.logprob for token in answer.logprobs]
    assert score.start == len(prompt)
    assert [token.logprob for token in score.positions] == pytest.approx(sampled, abs=1e-4)
    assert score.normalized_logprob == pytest.approx(statistics.fmean(sampled), abs=1e-4)
    assert [token.token_id for token in score.positions[0].requested] == [7]
    assert [token.token_id for token in client.score(prompt).positions] == prompt[1:]


def test_a_tool_call_and_its_result_go_back_into_the_conversation(client):
    city = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    schema = {"type": "object", **city, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    answer = client.chat(
        QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    )

    [call] = answer.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    assert answer.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    without_call = [*QUESTION, {"role": "assistant", "content": ""}, result]
    assert len(client.tokenize([*QUESTION, answer.message, result], tools=tools)) > len(
        client.tokenize(without_call, tools=tools)
    )


def test_a_stream_holds_the_cluster_until_it_is_closed(served, client):
    with client.stream("Hello", ignore_eos=True) as stream:
        next(stream)
        with pytest.raises(Busy):
            client.flush_cache()
    served.wait_until_idle()
    client.flush_cache()
    assert [worker.pages.cached for worker in client.workers()] == [0, 0]


def test_each_worker_writes_a_profile(client, tmp_path):
    client.start_profile(tmp_path, num_steps=1)
    client.generate("Hello", max_new_tokens=2)
    traces = client.stop_profile()
    assert traces.keys() == {worker.id for worker in client.workers()}
    assert set(map(Path, traces.values())) == set(tmp_path.iterdir())
