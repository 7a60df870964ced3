"""The public gRPC services, given exact tokens."""

import math

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import errors
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router.core.request import MAX_BODY_BYTES
from tests.router.harness import EOS, LIMITS, MODEL_NAME, STALL, logprob_of, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

Code = grpc.StatusCode
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def inference(router):
    return inference_pb2_grpc.InferenceStub(router.channel)


async def responses_to(inference, **fields):
    return [response async for response in inference.Generate(pb.GenerateRequest(**fields))]


async def failure_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value


async def test_generate_streams_what_is_new(router, inference, oracle):
    one, two = oracle.encode(" one two")
    router.cluster.script = [[one], [two, EOS]]
    first, last = await responses_to(inference, text="Hi", logprobs={"top": 1}, request_id="mine")

    assert (first.text, first.output_ids, first.HasField("finish")) == (" one", [one], False)
    assert (last.text, last.output_ids, last.request_id) == (" two", [two, EOS], "mine")
    assert last.finish == pb.Finish(reason="REASON_STOP", matched_token_id=EOS)
    assert last.usage == pb.Usage(prompt_tokens=1, completion_tokens=3, cached_tokens=1)
    assert last.route == pb.RouteInfo(
        decode_worker="decode-1", prefill_worker="prefill-1", transferred_tokens=2, migrations=3
    )
    [position] = first.output_logprobs
    assert position.chosen == pb.TokenLogprob(
        token_id=one, logprob=logprob_of(one), token_bytes=b" one"
    )
    assert [(top.token_id, top.logprob) for top in position.top] == [(100, -1)]


@pytest.mark.parametrize(
    ("sampling", "finish"),
    [
        ({"stop": ["two"]}, pb.Finish(reason="REASON_STOP", matched_text="two")),
        ({"max_new_tokens": 2}, pb.Finish(reason="REASON_LENGTH")),
    ],
)
async def test_the_last_response_says_why(router, inference, oracle, sampling, finish):
    router.cluster.script = [oracle.encode(" one two three"), STALL]
    [response] = await responses_to(inference, input_ids={"ids": [5]}, sampling=sampling)
    assert (response.finish, len(response.output_ids)) == (finish, 2)
    assert not response.output_logprobs


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0},
        {"seed": 2**64 - 1, "temperature": 0, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
        {"seed": 1, "ignore_eos": True, "stop_token_ids": [9]},
        {"seed": 1, "frequency_penalty": 1, "presence_penalty": 2, "repetition_penalty": 3},
        {"seed": 1, "logit_bias": {7: -100, 5: 0.5}},
    ],
)
async def test_grpc_and_http_ask_the_cluster_for_the_same(router, inference, options):
    router.cluster.script = [[9] * LIMITS.context_length]
    chat = {"messages": HELLO}
    await responses_to(inference, chat=chat, sampling=options, request_id="r", cache_salt="s")
    await router.post("/v1/chat/completions", messages=HELLO, rid="r", cache_salt="s", **options)
    over_grpc, over_http = router.cluster.requests
    assert over_grpc == over_http
    assert (await inference.Tokenize(pb.TokenizeRequest(chat=chat))).token_ids == over_grpc.prompt


@pytest.mark.parametrize(
    ("kind", "value"),
    [("json_schema", "{}"), ("regex", "a+"), ("ebnf", 'root ::= "a"'), ("choices", ["a", "b"])],
)
async def test_grpc_and_http_constrain_and_process_alike(router, inference, kind, value):
    processor = {"name": "ban", "parameters_json": '{"id": 5}'}
    await responses_to(
        inference,
        text="Hi",
        sampling={
            "seed": 1,
            "max_new_tokens": 4,
            "min_new_tokens": 2,
            "logit_processor": processor,
        },
        constraint={kind: {"values": value} if kind == "choices" else value},
    )
    options = {"custom_logit_processor": "ban", "custom_params": {"id": 5}, kind: value}
    await router.post("/v1/completions", prompt="Hi", seed=1, max_tokens=4, min_tokens=2, **options)
    over_grpc, over_http = router.cluster.requests
    assert over_grpc.sampling == over_http.sampling


async def test_text_options_keep_special_tokens_and_the_stop(router, inference):
    router.cluster.script = [[1, EOS]]
    options = pb.TextOptions(
        keep_special_tokens=True, keep_stop=True, spaces_between_special_tokens=True
    )
    [response] = await responses_to(inference, text="Hi", text_options=options)
    assert response.text == "<|im_start|> <|im_end|>"


async def test_prompt_logprobs_come_once_for_all_the_choices(router, inference):
    router.cluster.script = [[8], [EOS]]
    responses = await responses_to(
        inference,
        input_ids={"ids": [5, 6, 7]},
        sampling={"n": 2},
        logprobs={"prompt_start": 0, "token_ids": [9]},
    )
    assert sorted(each.index for each in responses if each.HasField("finish")) == [0, 1]
    [first] = [each for each in responses if each.HasField("prompt_logprobs")]
    scores = first.prompt_logprobs
    assert (first.index, first.output_ids, scores.start) == (0, [8], 1)
    assert [position.chosen.token_id for position in scores.positions] == [6, 7]
    assert scores.normalized_logprob == (logprob_of(6) + logprob_of(7)) / 2
    for position in (*scores.positions, *first.output_logprobs):
        assert [(each.token_id, each.logprob) for each in position.requested] == [
            (9, logprob_of(9))
        ]


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({}, Code.INVALID_ARGUMENT, "no prompt"),
        ({"input_ids": {}}, Code.INVALID_ARGUMENT, "input_ids must not be empty"),
        ({"input_ids": {"ids": [2**32 - 1]}}, Code.INVALID_ARGUMENT, "token ids from 0"),
        ({"text": "Hi", "sampling": {"top_p": math.nan}}, Code.INVALID_ARGUMENT, "top_p"),
        ({"text": "Hi", "sampling": {"n": 0}}, Code.INVALID_ARGUMENT, "n must be from 1"),
        (
            {"text": "Hi", "constraint": {"json_schema": "{"}},
            Code.INVALID_ARGUMENT,
            "constraint.json_schema",
        ),
        (
            {"text": "Hi", "logprobs": {"prompt_start": 9}},
            Code.INVALID_ARGUMENT,
            "logprobs.prompt_start",
        ),
        (
            {"chat": {"messages": HELLO, "template_kwargs": {"x": math.nan}}},
            Code.INVALID_ARGUMENT,
            "finite",
        ),
        (
            {"chat": {"messages": HELLO, "template_kwargs": {"x": [True] * 50_000}}},
            Code.INVALID_ARGUMENT,
            "at most 131072 bytes",
        ),
        ({"chat": {"messages": HELLO * 10_001}}, Code.INVALID_ARGUMENT, "at most 10000"),
        ({"text": "Hi", "model": "other"}, Code.NOT_FOUND, MODEL_NAME),
        ({"text": "x" * MAX_BODY_BYTES}, Code.RESOURCE_EXHAUSTED, str(MAX_BODY_BYTES)),
    ],
)
async def test_bad_input_gets_its_status_code(inference, fields, code, words):
    failure = await failure_of(responses_to(inference, **fields))
    assert failure.code() == code
    assert words in failure.details()


async def test_an_option_from_a_newer_client_is_refused(inference):
    request = pb.GenerateRequest(text="Hi")
    request.sampling.MergeFromString(b"\xa0\x06\x01")  # field 100, set to 1
    assert (await failure_of(inference.Generate(request).read())).code() == Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.Overloaded("Full."), Code.RESOURCE_EXHAUSTED),
        (errors.Unavailable("Gone."), Code.UNAVAILABLE),
        (errors.Aborted("Slow."), Code.ABORTED),
        (KeyError("bug"), Code.INTERNAL),
    ],
)
async def test_a_failure_in_mid_stream_gets_its_status_code(router, inference, error, code):
    router.cluster.script = [[5], error]
    call = inference.Generate(pb.GenerateRequest(text="Hi"))
    assert (await call.read()).output_ids == [5]
    assert (await failure_of(call.read())).code() == code


@pytest.mark.parametrize("script", [[STALL], [[5], STALL]], ids=["queued", "generating"])
async def test_cancelling_aborts_the_work(router, inference, script):
    router.cluster.script = script
    call = inference.Generate(pb.GenerateRequest(text="Hi"))
    await until(lambda: router.cluster.running)
    call.cancel()
    await until(lambda: not router.cluster.running)


async def test_a_deadline_aborts_the_work(router, inference):
    router.cluster.script = [STALL]
    call = inference.Generate(pb.GenerateRequest(text="Hi"), timeout=1)
    await until(lambda: router.cluster.running)
    assert (await failure_of(call.read())).code() == Code.DEADLINE_EXCEEDED
    await until(lambda: not router.cluster.running)


async def test_model_info_matches_http(router, inference):
    info = await inference.GetModelInfo(pb.GetModelInfoRequest())
    over_http = (await router.http.get("/model_info")).json()
    assert (info.served_model_name, info.max_total_tokens) == (MODEL_NAME, LIMITS.pool_tokens)
    assert all(value == over_http[field.name] for field, value in info.ListFields())


async def test_admin_lists_workers_and_flushes_when_idle(router, inference):
    admin = admin_pb2_grpc.AdminStub(router.channel)
    [worker] = (await admin.ListWorkers(admin_pb2.ListWorkersRequest())).workers
    assert (worker.role, worker.state) == (worker.ROLE_DECODE, worker.STATE_READY)
    assert (worker.id, worker.pages.cached, worker.decode_rows) == ("decode-1", 3, 6)

    await admin.FlushCache(admin_pb2.FlushCacheRequest())
    router.cluster.script = [[5], STALL]
    call = inference.Generate(pb.GenerateRequest(text="Hi"))
    await call.read()
    refusal = await failure_of(admin.FlushCache(admin_pb2.FlushCacheRequest()))
    call.cancel()
    await until(lambda: not router.cluster.running)
    assert (refusal.code(), router.cluster.flushes) == (Code.FAILED_PRECONDITION, 1)


async def test_health_follows_readiness(router):
    states = health_pb2.HealthCheckResponse
    request = health_pb2.HealthCheckRequest(service="kvrelay.v1.Inference")
    watch = health_pb2_grpc.HealthStub(router.channel).Watch(request, timeout=10)
    assert (await watch.read()).status == states.SERVING
    router.cluster.is_ready = False
    assert (await watch.read()).status == states.NOT_SERVING
    router.cluster.is_ready = True
    assert (await watch.read()).status == states.SERVING
    watch.cancel()
