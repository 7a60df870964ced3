"""The prompt in a reply: its echo and its logprobs."""

import pytest

from kvrelay.core.sampling_params import ScoringParams
from kvrelay_router.entrypoints.http.openai.replies import CompletionReply
from kvrelay_router.serving.output_processor import echo_of_text
from kvrelay_router.tokenizer.vocabulary import Vocabulary
from tests.router.harness import EOS, LIMITS, assert_runs_off_the_loop, logprob_of

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("as_ids", [False, True])
async def test_echo_lists_every_token_and_the_first_has_no_logprob(router, oracle, as_ids):
    prompt, output = oracle.encode("One two"), oracle.encode(" three four")
    router.cluster.script = [output[:1], output[1:]]
    body = {"prompt": prompt if as_ids else "One two", "echo": True, "logprobs": 1, "max_tokens": 2}
    whole = await router.post("/v1/completions", **body, n=2)
    assert [request.scoring for request in router.cluster.scored] == [ScoringParams(1, 1)]
    parts = [event["choices"][0] for event in await router.stream("/v1/completions", **body)]

    assert [part["text"] for part in parts] == ["One two three", " four"]
    for choice in whole["choices"]:
        logprobs = choice["logprobs"]
        assert choice["text"] == "One two three four"
        assert logprobs["tokens"] == ["One", " two", " three", " four"]
        assert logprobs["text_offset"] == [0, 3, 7, 13]
        assert logprobs["token_logprobs"] == [None, *map(logprob_of, prompt[1:] + output)]
        assert logprobs["top_logprobs"][:2] == [
            None,
            {oracle.decode([100]): -1, " two": logprob_of(prompt[1])},
        ]
        for key, values in logprobs.items():
            assert parts[0]["logprobs"][key] + parts[1]["logprobs"][key] == values
    # The score's own count, although generating then found the prompt cached.
    assert whole["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


async def test_echo_without_logprobs_scores_nothing(router, oracle):
    router.cluster.script = [[*oracle.encode(" there"), EOS]]
    answer = await router.post("/v1/completions", prompt="<|im_start|>Hi", echo=True, stop="Hi")
    [choice] = answer["choices"]
    assert (choice["text"], choice["logprobs"]) == ("<|im_start|>Hi there", None)
    assert router.cluster.scored == []


async def test_offsets_skip_what_the_tokenizer_added_to_a_text(oracle):
    token_ids = [oracle.bos_token_id, *oracle.encode(" One two<|im_end|>!")]
    echo = echo_of_text(Vocabulary(oracle), token_ids, "One two<|im_end|>!")
    assert echo.text_offsets == [0, 0, 3, 7, 17]


async def test_a_prompt_too_long_to_score_is_not_told_about_an_answer(router):
    body = {"prompt": [5] * (LIMITS.context_length + 1), "max_tokens": 0}
    error = (await router.http.post("/v1/completions", json=body)).json()["error"]
    assert error["message"] == (
        "This model's maximum context length is 512 tokens (context_length_exceeded): "
        "prompt has 513 tokens, and must fit the context length of 512 tokens."
    )


async def test_no_new_tokens_only_scores_even_a_prompt_that_fills_the_context(router):
    prompts = [[5] * LIMITS.context_length, [6]]
    answer = await router.post(
        "/v1/completions", prompt=prompts, echo=True, logprobs=0, max_tokens=0
    )
    full, lone = answer["choices"]
    assert full["logprobs"]["token_logprobs"] == [None] + [logprob_of(5)] * 511
    assert (lone["logprobs"]["token_logprobs"], lone["finish_reason"]) == ([None], "length")
    assert (answer["usage"]["completion_tokens"], router.cluster.requests) == (0, [])


async def test_no_new_tokens_still_puts_the_prompt_in_the_cache(router):
    answer = await router.post(
        "/generate", input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 0}, cache_salt="mine"
    )
    [scored] = router.cluster.scored
    assert (scored.prompt, scored.scoring, scored.cache_salt) == (
        [5, 6, 7],
        ScoringParams(2),
        "mine",
    )
    assert (answer["text"], answer["output_ids"]) == ("", [])
    assert answer["meta_info"]["finish_reason"] == {"type": "length", "length": 0}


@pytest.mark.parametrize(
    ("start", "listed"), [(0, [5, 6, 7]), (1, [6, 7]), (2, [7]), (-1, [7]), (3, [])]
)
async def test_generate_lists_the_prompt_from_logprob_start_len(router, start, listed):
    answer = await router.post(
        "/generate",
        input_ids=[5, 6, 7],
        return_logprob=True,
        logprob_start_len=start,
        top_logprobs_num=1,
        token_ids_logprob=[9, 8],
    )
    meta, unscored, scored = answer["meta_info"], listed[:1], listed[1:]
    asked = [[logprob_of(9), 9, None], [logprob_of(8), 8, None]]
    assert meta["input_token_logprobs"] == [
        *([None, each, None] for each in unscored),
        *([logprob_of(each), each, None] for each in scored),
    ]
    blank = [None] * len(unscored)
    assert meta["input_top_logprobs"] == blank + [[[-1, 100, None]]] * len(scored)
    assert meta["input_token_ids_logprobs"] == blank + [asked] * len(scored)
    assert meta["output_token_ids_logprobs"] == [asked]
    mean = sum(map(logprob_of, scored)) / len(scored) if scored else None
    assert meta["normalized_prompt_logprob"] == mean


async def test_a_default_length_shrinks_to_the_limit_on_logprobs(router):
    messages = [{"role": "user", "content": "Hi"}]
    await router.post(
        "/v1/chat/completions", messages=messages, n=100, logprobs=True, top_logprobs=49
    )
    assert {request.sampling.max_new_tokens for request in router.cluster.requests} == {400}


async def test_health_is_answered_while_a_huge_reply_is_serialized(router, monkeypatch):
    body = {"prompt": [5] * 500, "echo": True, "logprobs": 64, "max_tokens": 0}
    await assert_runs_off_the_loop(
        router, monkeypatch, CompletionReply, "whole", "/v1/completions", body
    )


async def test_an_echo_of_token_ids_has_their_special_tokens(router, oracle):
    prompt = oracle.encode("<|im_start|>user\nHi<|im_end|>")
    answer = await router.post("/v1/completions", prompt=prompt, echo=True)
    assert answer["choices"][0]["text"] == oracle.decode(prompt)  # without the answer's own EOS
