"""Priorities, deadlines, overload and draining."""

import asyncio

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.serving import request_tracker
from kvrelay_router.tokenizer.tokenizer import Tokenizer
from tests.router.harness import STALL, error_of, rpc_failure, running_router, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

BODIES = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/embeddings": {"input": "Hi"},
    "/encode": {"text": "Hi"},
}


def generate(router, timeout=None, **fields):
    stub = inference_pb2_grpc.InferenceStub(router.channel)
    return stub.Generate(pb.GenerateRequest(text="Hi", **fields), timeout=timeout)


async def test_a_full_cluster_refuses_low_priorities_before_tokenizing(router, monkeypatch):
    cluster = router.cluster
    cluster.least_priority = 1
    for path, body in BODIES.items():
        await router.post(path, **body, priority=3)
    await generate(router, priority=3).read()
    assert [each.priority for each in cluster.requests + cluster.pooled] == [3] * 6

    monkeypatch.delattr(Tokenizer, "encode")
    for path, body in BODIES.items():
        response = await router.http.post(path, json=body)
        assert (error_of(response, 429)["type"], response.headers["retry-after"]) == (
            "overloaded_error",
            "1",
        )
    assert (await rpc_failure(generate(router)))[0] == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_the_deadline_is_the_soonest_limit(router):
    async def over_http(seconds):
        headers = {"x-request-timeout": str(seconds)}
        await router.http.post("/generate", json={"text": "Hi"}, headers=headers)

    now, most = asyncio.get_running_loop().time, router.settings.request_timeout
    for call, seconds in (
        (lambda: over_http(500), 500),
        (lambda: over_http(10 * most), most),
        (lambda: generate(router, timeout=700).read(), 700),
        (lambda: generate(router).read(), most),
    ):
        before = now()
        await call()
        # gRPC rounds a timeout up to three digits.
        assert before - 1 <= router.cluster.deadlines.pop() - seconds <= now() + 10


@pytest.mark.parametrize("path", ["/generate", "/encode"])
async def test_a_callers_own_time_limit_is_enforced(router, path):
    router.cluster.script, router.cluster.stalls_prompts = [STALL], True

    async def error(limit, status):
        headers = {"x-request-timeout": limit}
        return error_of(await router.http.post(path, json=BODIES[path], headers=headers), status)

    async def counts():
        api = "generate" if path == "/generate" else "embeddings"
        outcomes = ("deadline", "timeout")
        return [await router.metric("kvrelay_requests_total", api=api, outcome=x) for x in outcomes]

    own, ours = await counts()
    assert "0.05 s (its own limit)" in (await error("0.05", 504))["message"]
    assert await counts() == [own + 1, ours]
    assert router.cluster.running == 0
    for wrong in ("soon", "0", "nan"):
        assert (await error(wrong, 400))["param"] == "X-Request-Timeout"


async def test_the_router_holds_only_so_many_requests(router, monkeypatch):
    monkeypatch.setattr(request_tracker, "MAX_REQUESTS_AT_ONCE", 1)
    router.cluster.script = [STALL]
    call = asyncio.create_task(router.post("/generate", text="Hi"))
    await until(lambda: router.cluster.running)
    error_of(await router.http.post("/encode", json={"text": "Hi"}), 429)
    await router.http.post("/abort_request", json={"abort_all": True})
    await call
    await router.post("/encode", text="Hi")


async def test_draining_refuses_new_requests_and_waits_for_running_ones(tokenizer_folder):
    async with running_router(tokenizer_folder) as router:
        router.cluster.script = [[5], STALL]
        running = asyncio.create_task(router.post("/generate", text="Hi"))
        await until(lambda: router.cluster.running)
        draining = asyncio.create_task(router.engine.drain())

        async for status in health_pb2_grpc.HealthStub(router.channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=30
        ):
            if status.status == status.NOT_SERVING:
                break
        for path, body in BODIES.items():
            error_of(await router.http.post(path, json=body), 503)
        for path in ("/ready", "/health_generate"):
            error_of(await router.http.get(path), 503)
        assert (await rpc_failure(generate(router)))[0] == grpc.StatusCode.UNAVAILABLE
        assert (await router.http.get("/health")).status_code == 200
        assert not draining.done()

        await router.http.post("/abort_request", json={"abort_all": True})
        await draining
        assert (await running)["output_ids"] == [5]
