"""Real clients against the real model, over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest

from kvrelay.config.settings import DEFAULT_MODEL
from tests.support.processes import wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def generate(served, text, **sampling):
    body = {"text": text, "sampling_params": sampling, "return_logprob": True}
    return served.http.post("/generate", json=body).raise_for_status().json()


def decode_rows(served):
    return served.worker("decode")["decode_rows"]


def test_chat_answers_alike_streamed_and_not(client):
    [model] = client.models.list()
    request = {"model": model.id, "messages": QUESTION, "temperature": 0, "max_tokens": 64}
    whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=3)
    with client.chat.completions.stream(
        **request, logprobs=True, top_logprobs=3, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()

    [choice] = whole.choices
    assert model.id == whole.model == DEFAULT_MODEL
    assert "Paris" in choice.message.content
    assert choice.finish_reason == streamed.choices[0].finish_reason == "stop"
    assert choice.message.content == streamed.choices[0].message.content
    assert choice.logprobs.content == streamed.choices[0].logprobs.content
    assert len(choice.logprobs.content) == whole.usage.completion_tokens
    for entry in choice.logprobs.content:
        likeliest, _, _ = entry.top_logprobs
        assert (entry.token, entry.logprob) == (likeliest.token, likeliest.logprob)
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_stop_string_ends_the_answer_and_the_work(served, client):
    before = decode_rows(served)
    completion = client.completions.create(
        model=DEFAULT_MODEL, prompt="1, 2, 3, 4,", temperature=0, max_tokens=4000, stop="7, 8"
    )
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (" 5, 6, ", "stop")
    served.wait_until_idle()
    assert decode_rows(served) - before < 200


def test_a_seed_fixes_the_sample_whatever_else_is_asked(served):
    def sample(seed):
        answer = generate(served, "Once upon a time", max_new_tokens=16, sampling_seed=seed)
        return answer["meta_info"]["output_token_logprobs"]

    alone = sample(-7)
    with ThreadPoolExecutor(4) as threads:
        samples = [threads.submit(sample, seed) for seed in (1, -7, 2, 3)]
        for wrong in ({"input_ids": [49152]}, {"input_ids": [5] * 8192}, {"text": ""}):
            assert served.http.post("/generate", json=wrong).status_code == 400
    assert [each.result() == alone for each in samples] == [False, True, False, False]


@pytest.mark.parametrize(
    "extreme",
    [{"top_k": 1, "temperature": 1000}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-5}],
)
def test_the_narrowest_filters_are_greedy(served, extreme):
    greedy = generate(served, "The capital of France is", max_new_tokens=4, temperature=0)
    narrow = generate(served, "The capital of France is", max_new_tokens=4, **extreme)
    assert narrow["output_ids"] == greedy["output_ids"]


def test_hanging_up_on_a_stream_stops_the_work_and_allows_a_flush(served):
    before = decode_rows(served)
    body = {"text": "Hello", "sampling_params": ENDLESS, "stream": True}
    with served.http.stream("POST", "/generate", json=body) as response:
        lines = response.iter_lines()
        meta_info = json.loads(next(lines).removeprefix("data: "))["meta_info"]
        assert meta_info["decode_worker"] == served.worker("decode")["id"]
        assert served.http.post("/flush_cache").status_code == 400
    served.wait_until_idle()
    assert decode_rows(served) - before < 1000
    assert served.http.post("/flush_cache").status_code == 200
    assert [worker["pages"]["cached"] for worker in served.workers()] == [0, 0]


def test_hanging_up_before_an_unstreamed_answer_stops_the_work(served):
    before = decode_rows(served)
    connection = HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", "/generate", json.dumps({"text": "Hi", "sampling_params": ENDLESS}))
    wait_for(lambda: decode_rows(served) > before)
    connection.close()
    served.wait_until_idle()
    assert decode_rows(served) - before < 1000
