"""Hidden states, `input_embeds`, scaled logprobs, and serving with no tokenizer."""

import dataclasses
import math

import grpc
import numpy as np
import pytest

from kvrelay.core.sampling_params import LogprobScale
from kvrelay.errors import InvalidRequest
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from tests.router.harness import (
    EOS,
    LIMITS,
    WIDTH,
    error_of,
    rpc_failure,
    running_router,
    state_before,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

ASK = [{"role": "user", "content": "Hi"}]


def generate(router, **fields):
    return inference_pb2_grpc.InferenceStub(router.channel).Generate(pb.GenerateRequest(**fields))


def states(*token_ids):
    return list(map(state_before, token_ids))


async def test_generate_gives_the_prompts_rows_and_then_one_for_each_step(router):
    router.cluster.script = [[20], [21, EOS]]
    body = {"input_ids": [5, 6, 7], "return_hidden_states": True}
    expected = [states(6, 7, 20), *states(21, EOS)]
    assert (await router.post("/generate", **body))["meta_info"]["hidden_states"] == expected
    assert (await router.stream("/generate", **body))[-1]["meta_info"]["hidden_states"] == expected
    last = await router.post("/generate", input_ids=[5, 6, 7], return_hidden_states="last")
    assert (last["meta_info"]["hidden_states"], len(router.cluster.scored)) == (
        state_before(EOS),
        2,
    )


async def test_the_prompts_states_do_not_move_the_start_of_its_logprobs(router):
    body = {"input_ids": [5, 6, 7, 8], "return_logprob": True, "logprob_start_len": 2}
    plain = await router.post("/generate", **body)
    both = await router.post("/generate", **body, return_hidden_states=True)
    assert both["meta_info"]["input_token_logprobs"] == plain["meta_info"]["input_token_logprobs"]


@pytest.mark.parametrize("prompt", [[5], [5, 6, 7]])
async def test_with_a_length_of_0_the_prompts_last_row_is_still_given(router, prompt):
    router.cluster.script = [[20]]
    answer = await router.post(
        "/generate",
        input_ids=prompt,
        return_hidden_states=True,
        sampling_params={"max_new_tokens": 0},
    )
    assert answer["output_ids"] == []
    assert answer["meta_info"]["hidden_states"] == [states(*prompt[1:], 20)]


async def test_openais_routes_give_the_state_behind_the_last_token(router, oracle):
    one, two, three = oracle.encode(" one two three")
    router.cluster.script = [[one], [two, three]]
    asked = {"return_hidden_states": True, "stop": " two"}
    for path, body in (
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": ASK}),
    ):
        [choice] = (await router.post(path, **body, **asked))["choices"]
        *_, finished, last = [
            each["choices"][0] for each in await router.stream(path, **body, **asked)
        ]
        assert (
            choice["hidden_states"] == last.get("delta", last)["hidden_states"] == state_before(two)
        )
        assert (finished["finish_reason"], last["finish_reason"]) == ("stop", None)
    assert router.cluster.scored == []


async def test_grpc_gives_states_beside_their_tokens(router):
    router.cluster.script = [[20], [EOS]]
    call = generate(router, input_ids={"ids": [5, 6, 7]}, hidden_states={"prompt": True})
    first, last = [response async for response in call]
    assert [row.values for row in first.prompt_hidden_states] == states(6, 7)
    rows = [*first.output_hidden_states, *last.output_hidden_states]
    assert [row.values for row in rows] == states(20, EOS)


async def test_hidden_states_are_bounded(router):
    router.cluster.current_limits = dataclasses.replace(LIMITS, hidden_size=2**20)
    body = {"input_ids": [5] * 7, "return_hidden_states": True}
    await router.post("/generate", **body)
    assert router.cluster.requests[0].sampling.max_new_tokens == 10
    response = await router.http.post(
        "/generate", json={**body, "sampling_params": {"max_new_tokens": 11}}
    )
    assert "at most 16 states" in error_of(response, 400)["message"]


async def test_input_embeds_reach_the_cluster_as_float32(router):
    rows = np.arange(3 * WIDTH, dtype=np.float32).reshape(3, WIDTH) / 7
    answer = await router.post("/generate", input_embeds=rows.tolist(), return_logprob=True)
    await generate(router, input_embeds={"rows": [{"values": row} for row in rows.tolist()]}).read()
    batch = await router.post("/generate", input_embeds=[rows.tolist(), rows[:1].tolist()])
    ran = [(each.prompt, each.input_embeds) for each in router.cluster.requests]
    assert ran == [([0, 0, 0], rows.tobytes())] * 3 + [([0], rows[:1].tobytes())]
    assert (answer["meta_info"]["input_token_logprobs"], len(batch)) == ([], 2)
    failure = await rpc_failure(generate(router, input_embeds={"rows": [{"values": [math.inf]}]}))
    assert failure[:2] == (grpc.StatusCode.INVALID_ARGUMENT, "input_embeds")


@pytest.mark.parametrize(
    ("scaled", "normalized", "temperature", "scale"),
    [
        (False, False, 0.5, None),
        (True, False, 0.5, LogprobScale(0.5, 1)),
        (False, True, 0.5, LogprobScale(1, 0.25)),
        (True, True, 0.5, LogprobScale(0.5, 0.25)),
        (True, False, 0, None),
    ],
)
async def test_logprobs_are_scaled_as_asked(router, scaled, normalized, temperature, scale):
    sampling = {"temperature": temperature, "top_p": 0.25}
    await router.post(
        "/generate",
        input_ids=[5, 6],
        sampling_params=sampling,
        return_logprob=True,
        logprob_start_len=0,
        temp_scaled_logprobs=scaled,
        top_p_normalized_logprobs=normalized,
    )
    logprobs = {"temperature_scaled": scaled, "top_p_normalized": normalized}
    await generate(router, text="Hi", sampling=sampling, logprobs=logprobs).read()
    assert [each.sampling.logprob_scale for each in router.cluster.requests] == [scale] * 2
    assert router.cluster.scored[0].scoring.logprob_scale == scale


async def test_a_token_outside_the_nucleus_has_a_number_that_json_can_hold(router):
    answer = await router.post(
        "/generate",
        text="Hi",
        sampling_params={"top_p": 0.5},
        return_logprob=True,
        token_ids_logprob=[9],
        top_p_normalized_logprobs=True,
    )
    assert answer["meta_info"]["output_token_ids_logprobs"] == [
        [[np.finfo(np.float32).min, 9, None]]
    ]


@pytest.mark.parametrize("field", ["regex", "custom_logit_processor"])
async def test_what_a_length_of_0_leaves_unused_is_still_checked_once(router, field):
    body = {"prompt": [[5, 6], [7, 8]], "max_tokens": 0, field: "x"}
    assert (await router.post("/v1/completions", **body))["usage"]["completion_tokens"] == 0
    assert len(router.cluster.requests) == 1
    router.cluster.script = [InvalidRequest("No good.")]
    assert error_of(await router.http.post("/v1/completions", json=body), 400)["param"] == field


async def test_without_a_tokenizer_only_token_ids_go_in_and_out(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 9}')
    async with running_router(tmp_path, model_flags={"skip_tokenizer_init": True}) as router:
        router.cluster.script = [[20, 9]]
        answer = await router.post("/generate", input_ids=[5], return_logprob=True)
        assert (answer["output_ids"], "text" in answer) == ([20, 9], False)
        assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": 9}
        assert (await generate(router, input_ids={"ids": [5]}, logprobs={}).read()).output_ids == [
            20,
            9,
        ]
        await router.post("/v1/embeddings", input=[5])
        for path, body, field in [
            ("/generate", {"text": "Hi"}, "text"),
            ("/generate", {"input_ids": [5], "sampling_params": {"stop": "a"}}, "stop"),
            ("/generate", {"input_ids": [5], "sampling_params": {"regex": "a"}}, "regex"),
            (
                "/generate",
                {"input_ids": [5], "return_text_in_logprobs": True},
                "return_text_in_logprobs",
            ),
            ("/v1/completions", {"prompt": [5]}, None),
            ("/v1/chat/completions", {"messages": ASK}, "messages"),
            ("/v1/embeddings", {"input": "Hi"}, "input"),
            ("/detokenize", {"tokens": [5]}, "tokens"),
        ]:
            error = error_of(await router.http.post(path, json=body), 400)
            assert error["param"] == field
            assert "--skip-tokenizer-init" in error["message"]
