"""Ending requests by their ids, and keeping callers with different keys apart."""

import asyncio
import math

import grpc
import httpx
import pytest

from kvrelay.config.settings import AccessSettings, environment_with
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.entrypoints.grpc.convert import read_request
from tests.router.harness import EOS, STALL, error_of, rpc_failure, running_router, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

ABORT = "/abort_request"


async def started(router, *calls, running=None):
    tasks = [asyncio.ensure_future(call) for call in calls]
    await until(lambda: router.cluster.running == (running or len(calls)))
    return tasks


async def abort(router, **body):
    assert (await router.http.post(ABORT, json=body)).status_code == 200


async def test_an_aborted_answer_keeps_what_it_had_on_every_front(router, oracle):
    router.cluster.script = [oracle.encode(" one two"), STALL]
    held = {"stop": " two three"}  # " two" is held back, and must still come out
    stub = inference_pb2_grpc.InferenceStub(router.channel)
    rpc = stub.Generate(pb.GenerateRequest(text="Hi", request_id="mine"))
    await rpc.read()
    before = await router.metric("kvrelay_generation_tokens_total")
    native, streamed = await started(
        router,
        router.post("/generate", text="Hi", rid="mine", sampling_params=held),
        router.stream("/v1/completions", prompt="Hi", rid="mine", n=2, **held),
        running=4,
    )
    while await router.metric("kvrelay_generation_tokens_total") < before + 6:
        pass
    await stub.Abort(pb.AbortRequest(request_id="mine"))

    answer = await native
    assert (answer["text"], answer["meta_info"]["finish_reason"]["type"]) == (" one two", "abort")
    endings = [event["choices"][0] for event in (await streamed)[2:]]
    assert [(each["text"], each["finish_reason"]) for each in endings] == [(" two", "abort")] * 2
    assert (await rpc.read()).finish.reason == pb.Finish.REASON_ABORT
    assert router.cluster.running == 0
    assert await router.metric("kvrelay_requests_total", api="generate", outcome="cancelled") == 1


async def test_one_prompt_of_a_batch_or_all_of_it_can_be_aborted(router):
    router.cluster.script = [STALL]
    batch, other = await started(
        router,
        router.post("/generate", input_ids=[[5]] * 3, rid="job"),
        router.post("/generate", text="Hi", rid="job2"),
        running=4,
    )
    await abort(router, rid="job_1")
    await until(lambda: router.cluster.running == 3)
    await abort(router, rid="job")
    assert [each["meta_info"]["finish_reason"]["type"] for each in await batch] == ["abort"] * 3
    assert (router.cluster.running, other.done()) == (1, False)
    await abort(router, rid="", abort_all=True)
    assert (await other)["output_ids"] == []
    router.cluster.script = [[EOS]]
    assert (await router.post("/generate", text="Hi", rid="job2"))["output_ids"] == [EOS]


async def test_answers_that_wait_in_the_router_never_start(router):
    router.cluster.script = [STALL]
    call = router.post("/v1/completions", prompt=[[5]] * 200, rid="job")
    [batch] = await started(router, call, running=128)
    await abort(router, rid="job")
    assert [each["finish_reason"] for each in (await batch)["choices"]] == ["abort"] * 200
    assert len(router.cluster.requests) == 128


async def test_an_abort_reaches_prompts_that_are_being_scored_or_pooled(router):
    router.cluster.stalls_prompts = True
    stub = inference_pb2_grpc.InferenceStub(router.channel)
    scored, pooled, rpc = await started(
        router,
        router.post("/v1/completions", prompt=[5, 6], echo=True, logprobs=1, max_tokens=0, n=2),
        router.http.post("/v1/embeddings", json={"input": "Hi"}),
        rpc_failure(stub.Embed(pb.EmbedRequest(inputs=[{"text": "Hi"}]))),
    )
    await abort(router, abort_all=True)
    assert [each["finish_reason"] for each in (await scored)["choices"]] == ["abort"] * 2
    error_of(await pooled, 499)
    assert ((await rpc)[0], router.cluster.running) == (grpc.StatusCode.ABORTED, 0)


async def test_an_abort_must_say_what_to_end(router):
    assert error_of(await router.http.post(ABORT, json={"rid": ""}), 400)["param"] == "rid"


async def test_without_a_key_the_salt_stays_as_it_is(router):
    await router.post("/generate", text="Hi", cache_salt="pepper")
    assert router.cluster.requests[0].cache_salt == "pepper"


async def test_keys_share_neither_pages_nor_aborts(tokenizer_folder, monkeypatch):
    keys = {name: name * 16 for name in ("ann", "bob", "root")}
    access = AccessSettings(api_key=[keys["ann"], keys["bob"]], admin_api_key=keys["root"])
    for name, value in environment_with(access).items():
        monkeypatch.setenv(name, value)
    async with running_router(tokenizer_folder) as router:
        cluster = router.cluster

        async def post(caller: str, path: str, **body) -> httpx.Response:
            headers = {"authorization": f"Bearer {keys[caller]}"}
            return (await router.http.post(path, json=body, headers=headers)).raise_for_status()

        for caller, salt in (("ann", None), ("ann", "a"), ("bob", None), ("bob", "a")):
            await post(
                caller, "/v1/completions", prompt=[5, 6], echo=True, logprobs=0, cache_salt=salt
            )
            await post(caller, "/encode", text=["Hi"], cache_salt=salt)
        metadata = [("authorization", f"Bearer {keys['ann']}")]
        stub = inference_pb2_grpc.InferenceStub(router.channel)
        await stub.Generate(pb.GenerateRequest(text="Hi"), metadata=metadata).read()
        *salts, over_grpc = [each.cache_salt for each in cluster.requests]
        assert (len({*salts, "", "a"}), over_grpc) == (6, salts[0])
        assert [each.cache_salt for each in cluster.scored + cluster.pooled] == salts * 2

        cluster.script = [STALL]
        calls = [post(caller, "/generate", text="Hi", rid="same") for caller in ("ann", "bob")]
        anns, bobs = await started(router, *calls)
        await post("ann", ABORT, abort_all=True)
        await anns
        assert (cluster.running, bobs.done()) == (1, False)
        await post("root", "/update_weights_from_disk", model_path="/new", abort_all_requests=True)
        await bobs


async def test_the_admin_key_aborts_the_requests_of_every_key(tokenizer_folder, monkeypatch):
    ann, bob, root = ({"authorization": f"Bearer {name}"} for name in ("ann", "bob", "root"))
    access = AccessSettings(api_key=["ann", "bob"], admin_api_key="root")
    for name, value in environment_with(access).items():
        monkeypatch.setenv(name, value)
    async with running_router(tokenizer_folder) as router:
        router.cluster.script = [STALL]
        first, *others = await started(
            router,
            *(
                router.http.post("/generate", json={"text": "Hi", "rid": rid}, headers=key)
                for rid, key in (("first", ann), ("second", ann), ("third", bob))
            ),
        )
        stub, by_id = inference_pb2_grpc.InferenceStub(router.channel), {"request_id": "first"}
        await stub.Abort(pb.AbortRequest(**by_id), metadata=list(root.items()))
        await first
        assert router.cluster.running == 2
        await router.http.post(ABORT, json={"abort_all": True}, headers=root)
        answers = await asyncio.gather(first, *others)
    assert {each.json()["meta_info"]["finish_reason"]["type"] for each in answers} == {"abort"}


async def test_an_abort_reaches_whichever_task_waits_for_the_next_delta(router):
    router.cluster.script = [[100], STALL]
    engine = router.engine
    request = read_request(pb.GenerateRequest(text="Hi", request_id="mine"))
    async with (
        engine.admit("grpc", math.inf, {}) as meter,
        engine.generate([request], meter) as deltas,
    ):
        await asyncio.ensure_future(anext(deltas))
        waiting = asyncio.ensure_future(anext(deltas))  # as `asyncio.wait_for` does in Python 3.11
        await abort(router, rid="mine")
        await until(waiting.done)
    assert (waiting.result().finish.reason, router.cluster.running) == ("abort", 0)


async def test_an_abort_stops_the_work_of_a_stream_whose_client_is_not_reading(router):
    router.cluster.script = [[100], STALL]
    engine = router.engine
    request = read_request(pb.GenerateRequest(text="Hi", request_id="mine"))
    async with (
        engine.admit("grpc", math.inf, {}) as meter,
        engine.generate([request], meter) as deltas,
    ):
        await anext(deltas)
        await abort(router, rid="mine")
        await until(lambda: not router.cluster.running)
        assert (await anext(deltas)).finish.reason == "abort"
