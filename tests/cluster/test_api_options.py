"""Choices, prompt logprobs and constraints, with real clients against the real model."""

import json
import re

import grpc
import jsonschema
import openai
import pytest

from kvrelay.config.settings import DEFAULT_MODEL
from kvrelay.v1 import inference_pb2, inference_pb2_grpc

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

STORY = "The lighthouse keeper climbed the stairs every night, and counted the ships. "
CITY = {
    "type": "object",
    "properties": {
        "name_of_the_city": {"type": "string", "maxLength": 12},
        "is_a_capital": {"type": "boolean"},
        "districts": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name_of_the_city", "is_a_capital", "districts"],
    "additionalProperties": False,
}


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def generate(served, text, **sampling):
    response = served.http.post("/generate", json={"text": text, "sampling_params": sampling})
    assert response.status_code == 200, response.text
    return response.json()


def test_every_choice_of_every_prompt_arrives_across_the_split(served, client):
    prompts = [f"{name}. {STORY * 20}Then" for name in ("Ann", "Bob")]
    request = {"model": DEFAULT_MODEL, "max_tokens": 6, "seed": 3, "temperature": 1.5}
    before = served.worker("prefill")["prompt_rows"]
    whole = client.completions.create(**request, prompt=prompts, n=3)
    prefilled = served.worker("prefill")["prompt_rows"] - before
    streamed = [""] * 6
    for chunk in client.completions.create(**request, prompt=prompts, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    alone = client.completions.create(**request, prompt=prompts[1])

    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(streamed))
    assert len(set(streamed[:3])) == len(set(streamed[3:])) == 3
    assert alone.choices[0].text == streamed[3]
    assert 0 < prefilled <= whole.usage.prompt_tokens


def test_echoed_logprobs_are_equal_cold_and_cached_and_as_generated(client):
    request = {"model": DEFAULT_MODEL, "echo": True, "logprobs": 2, "temperature": 0}
    prompt = f"Echo. {STORY * 3}He"
    cold, cached = (client.completions.create(**request, prompt=prompt, max_tokens=4) for _ in "ab")
    [choice] = cold.choices
    again = client.completions.create(**request, prompt=choice.text, max_tokens=0)

    first, *rest = choice.logprobs.token_logprobs
    assert (first, len(rest)) == (None, cold.usage.total_tokens - 1)
    assert all(logprob <= 0 for logprob in rest)
    assert choice.logprobs == cached.choices[0].logprobs == again.choices[0].logprobs


def test_a_chats_token_ids_score_as_they_were_generated(client):
    chat = client.chat.completions.create(
        model=DEFAULT_MODEL,
        messages=[{"role": "user", "content": "Name a colour."}],
        max_tokens=4,
        logprobs=True,
        temperature=0,
        extra_body={"return_token_ids": True},
    )
    [choice] = chat.choices
    scored = client.completions.create(
        model=DEFAULT_MODEL,
        prompt=chat.prompt_token_ids + choice.token_ids,
        max_tokens=0,
        extra_body={"prompt_logprobs": 1},
    )
    positions = scored.choices[0].prompt_logprobs[chat.usage.prompt_tokens :]
    entries = [each[str(token)] for each, token in zip(positions, choice.token_ids, strict=True)]
    assert [each["logprob"] for each in entries] == [t.logprob for t in choice.logprobs.content]
    assert {each["rank"] for each in entries} == {1}


def test_grpc_and_http_score_the_end_of_a_prompt_alike(served):
    text = f"Score. {STORY * 3}The end"
    prompt_tokens = generate(served, text, max_new_tokens=0)["meta_info"]["prompt_tokens"]
    body = {"text": text, "return_logprob": True, "logprob_start_len": prompt_tokens - 3}
    meta = served.http.post(
        "/generate", json={**body, "sampling_params": {"max_new_tokens": 0}}
    ).json()["meta_info"]
    request = inference_pb2.GenerateRequest(
        text=text, sampling={"max_new_tokens": 0}, logprobs={"prompt_start": prompt_tokens - 2}
    )
    with grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
        [response] = inference_pb2_grpc.InferenceStub(channel).Generate(request, timeout=120)

    chosen = [position.chosen for position in response.prompt_logprobs.positions]
    assert [each.token_bytes for each in chosen] == [b" The", b" end"]
    assert meta["input_token_logprobs"][1:] == [[t.logprob, t.token_id, None] for t in chosen]
    assert meta["cached_tokens"] > 0


def test_answers_follow_a_json_schema(client):
    completion = client.chat.completions.create(
        model=DEFAULT_MODEL,
        messages=[{"role": "user", "content": "Describe Paris in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
        n=3,
        seed=1,
        max_tokens=200,
    )
    assert [choice.finish_reason for choice in completion.choices] == ["stop"] * 3
    for choice in completion.choices:
        jsonschema.validate(json.loads(choice.message.content), CITY)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-z]{2}"}, r"\d{3}-[a-z]{2}"),
        ({"ebnf": 'root ::= "x" [0-9] "y"'}, r"x\dy"),
        ({"choices": ["a/b (c)\n#&-~", "é.*"]}, r"a/b \(c\)\n#&-~|é\.\*"),
    ],
)
def test_a_complete_grammar_ends_the_answer_even_under_ignore_eos(served, constraint, pattern):
    answer = generate(served, "Pick:", ignore_eos=True, **constraint)
    assert re.fullmatch(pattern, answer["text"])
    assert answer["meta_info"]["finish_reason"]["type"] == "stop"


def test_forced_tokens_end_exactly_at_a_stop_or_the_length(served):
    forced = {"regex": "one two three four five six seven", "temperature": 0}
    whole = generate(served, "Count:", **forced)["output_ids"]
    stopped = generate(served, "Count:", stop="ree f", **forced)
    cut = generate(served, "Count:", max_new_tokens=3, **forced)
    assert (stopped["text"], stopped["output_ids"]) == ("one two th", whole[:4])
    assert (cut["text"], cut["output_ids"]) == ("one two three", whole[:3])


def test_min_new_tokens_holds_off_an_end_that_a_bias_forces(served):
    [eos] = served.http.get("/model_info").json()["eos_token_ids"]
    answer = generate(served, "Hello", logit_bias={eos: 100}, min_new_tokens=3)
    assert answer["output_ids"].index(eos) == 3


@pytest.mark.parametrize(
    "wrong",
    [{"regex": "(a"}, {"json_schema": {"type": "nope"}}, {"custom_logit_processor": "nope"}],
)
def test_what_only_a_worker_can_refuse_gets_400_by_name(client, wrong):
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model=DEFAULT_MODEL, prompt="Hi", stream=True, extra_body=wrong)
    assert raised.value.param == min(wrong)
