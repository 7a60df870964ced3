"""vLLM's `return_token_ids` and `prompt_logprobs`."""

import pytest

from kvrelay_router.serving import input_processor
from tests.router.harness import EOS, error_of, logprob_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
PROMPTS = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, COMPLETE: {"prompt": "One two"}}


def prompt_fields(path, reply):
    return reply if path == CHAT else reply["choices"][0]


@pytest.mark.parametrize("path", PROMPTS)
async def test_token_ids_are_those_of_the_workers_streamed_or_not(router, oracle, path):
    output = [*oracle.encode(" three four five"), EOS]
    router.cluster.script = [[each] for each in output]
    body = PROMPTS[path] | {"return_token_ids": True}
    whole = await router.post(path, **body, n=2)
    prompt = router.cluster.requests[0].prompt
    assert [choice["token_ids"] for choice in whole["choices"]] == [output, output]
    assert prompt_fields(path, whole)["prompt_token_ids"] == prompt

    first, *later = events = await router.stream(path, **body)
    assert [each for event in events for each in event["choices"][0].get("token_ids", ())] == output
    assert prompt_fields(path, first)["prompt_token_ids"] == prompt
    assert not any("prompt_token_ids" in prompt_fields(path, event) for event in later)
    assert "token_ids" not in str(await router.post(path, **PROMPTS[path]))


async def test_prompt_ids_count_once_for_each_choice(router, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_BATCH_TOKENS", 0)
    body = {"prompt": [5] * 300, "n": 2, "max_tokens": 1}
    await router.post(COMPLETE, **body)
    refusal = await router.http.post(COMPLETE, json=body | {"return_token_ids": True})
    assert "tokens in all" in error_of(refusal, 400)["message"]


@pytest.mark.parametrize("path", PROMPTS)
async def test_prompt_logprobs_come_without_the_outputs(router, oracle, path):
    whole = await router.post(path, **PROMPTS[path], prompt_logprobs=0)
    assert whole["choices"][0]["logprobs"] is None
    expected = [
        {
            str(each): {
                "logprob": logprob_of(each),
                "rank": None,
                "decoded_token": oracle.decode([each]),
            }
        }
        for each in router.cluster.requests[0].prompt[1:]
    ]
    assert prompt_fields(path, whole)["prompt_logprobs"] == [None, *expected]
    first, *_ = await router.stream(path, **PROMPTS[path], prompt_logprobs=0)
    assert prompt_fields(path, first)["prompt_logprobs"] == [None, *expected]
    assert "prompt_logprobs" not in str(
        await router.post(path, **PROMPTS[path], prompt_logprobs=False)
    )


@pytest.mark.parametrize(("for_prompt", "for_output"), [(1, 3), (3, 1)])
async def test_the_prompt_and_the_output_each_get_their_own_count(router, for_prompt, for_output):
    router.cluster.script = [[5, EOS]]
    counts = {"prompt_logprobs": for_prompt, "top_logprobs": for_output}
    chat = await router.post(CHAT, **PROMPTS[CHAT], logprobs=True, **counts)
    ranks = [entry["rank"] for entry in chat["prompt_logprobs"][1].values()]
    assert ranks == [None, *range(1, for_prompt + 1)]
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == for_output

    reply = await router.post(
        COMPLETE, prompt=[5, 100], logprobs=for_output, prompt_logprobs=for_prompt
    )
    [choice] = reply["choices"]
    assert [entry["rank"] for entry in choice["prompt_logprobs"][1].values()] == list(
        range(1, for_prompt + 1)
    )
    plain = await router.post(COMPLETE, prompt=[5, 100], logprobs=for_output)
    assert choice["logprobs"] == plain["choices"][0]["logprobs"]


async def test_prompt_logprobs_cost_nothing_for_each_output_token(router, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_LOGPROB_ENTRIES", 8)
    body = {"prompt": [5, 6, 7], "prompt_logprobs": 3, "max_tokens": 100}
    await router.post(COMPLETE, **body)
    assert router.cluster.requests[0].sampling.top_logprobs == 0
    refusal = await router.http.post(COMPLETE, json=body | {"n": 2})
    assert error_of(refusal, 400)["param"] == "prompt_logprobs"
