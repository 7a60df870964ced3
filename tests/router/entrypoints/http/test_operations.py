"""The routes that describe and operate the cluster."""

import asyncio
import dataclasses
import re
from importlib.metadata import version

import pytest
from google.protobuf.json_format import MessageToDict

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.serving import health_probe
from tests.router.harness import EOS, LIMITS, MODEL_NAME, STALL, WORKER, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_without_workers_the_router_is_healthy_but_not_ready(router):
    assert (await router.http.get("/ready")).status_code == 200
    router.cluster.is_ready = False
    assert (await router.http.get("/health")).status_code == 200
    assert (await router.http.get("/v1/models")).json()["data"][0]["max_model_len"] is None
    assert await router.metric("kvrelay_ready") == 0
    for response in (
        await router.http.get("/ready"),
        await router.http.post("/generate", json={"text": "Hi"}),
    ):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")


async def test_the_model_is_described(router, tokenizer_folder):
    [card] = (await router.http.get("/v1/models")).json()["data"]
    assert (card["id"], card["max_model_len"]) == (MODEL_NAME, LIMITS.context_length)
    assert (await router.http.get(f"/v1/models/{MODEL_NAME}")).json() == card
    info = (await router.http.get("/model_info")).json()
    assert (info["model_path"], info["eos_token_ids"]) == (str(tokenizer_folder), [EOS])
    assert (await router.http.get("/get_model_info")).json() == info


async def test_workers_are_listed(router):
    listed = dataclasses.asdict(WORKER) | {"adapters": ["sql"]}
    assert (await router.http.get("/workers")).json() == {"workers": [listed]}


async def test_a_flush_is_refused_while_a_request_runs(router):
    for method in ("GET", "POST"):
        response = await router.http.request(method, "/flush_cache")
        assert (response.status_code, response.text) == (200, "Cache flushed.\n")
    router.cluster.script = [STALL]
    call = asyncio.create_task(router.post("/generate", text="Hi"))
    await until(lambda: router.cluster.running)
    refusal = await router.http.post("/flush_cache")
    call.cancel()
    await until(lambda: not router.cluster.running)
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (400, "busy_error")
    assert router.cluster.flushes == 2


async def test_metrics_count_requests_tokens_and_times(router):
    growth = [
        ("kvrelay_requests_total", {"api": "completions", "outcome": "stop"}, 1),
        ("kvrelay_requests_total", {"api": "completions", "outcome": "invalid"}, 1),
        ("kvrelay_prompt_tokens_total", {}, 5),
        ("kvrelay_generation_tokens_total", {}, 4),
        ("kvrelay_cached_tokens_total", {}, 1),
        ("kvrelay_transferred_tokens_total", {}, 2),
        ("kvrelay_migrations_total", {}, 3),
        ("kvrelay_time_to_first_token_seconds_count", {}, 1),
        ("kvrelay_inter_token_latency_seconds_count", {}, 2),
        ("kvrelay_request_duration_seconds_count", {}, 1),
    ]
    expected = [await router.metric(name, **labels) + by for name, labels, by in growth]
    router.cluster.script = [[5], [6, 7], [EOS]]
    await router.post("/v1/completions", prompt=[5] * 5)
    await router.http.post("/v1/completions", content=b"{")
    assert [await router.metric(name, **labels) for name, labels, _ in growth] == expected
    lines = (await router.http.get("/metrics")).text.splitlines()
    assert all(line.startswith(("#", "kvrelay_")) for line in lines)


async def test_the_openapi_document_describes_every_request_body(router):
    assert (await router.http.get("/docs")).status_code == 200
    response = await router.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    referenced = set(re.findall(r'"#/components/schemas/(\w+)"', response.text))
    assert {"ChatBody", "CompletionBody", "GenerateBody"} <= referenced <= set(schemas)
    assert "top_k" in schemas["ChatBody"]["properties"]


async def test_the_server_is_described_alike_over_http_and_grpc(router):
    info = (await router.http.get("/server_info")).json()
    assert (info["version"], info["port"]) == (version("kvrelay"), router.settings.port)
    assert (info["max_total_num_tokens"], info["max_req_input_len"]) == (4096, 511)
    assert (await router.http.get("/get_server_info")).json() == info
    stub = inference_pb2_grpc.InferenceStub(router.channel)
    assert MessageToDict((await stub.GetServerInfo(pb.GetServerInfoRequest())).info) == info


async def test_health_generate_runs_the_model_unless_it_has_just_answered(router, monkeypatch):
    cluster = router.cluster
    monkeypatch.setattr(health_probe, "RECENT_SECONDS", 0)
    assert (await router.http.get("/health_generate")).status_code == 200
    cluster.current_limits = dataclasses.replace(LIMITS, generates=False)
    assert (await router.http.get("/health_generate")).status_code == 200
    assert (len(cluster.requests), len(cluster.pooled)) == (1, 1)

    cluster.current_limits = LIMITS
    await router.post("/generate", text="Hi")
    cluster.script = [STALL]
    monkeypatch.setattr(health_probe, "PROBE_SECONDS", 0.05)
    assert ((await router.http.get("/health_generate")).status_code, cluster.running) == (503, 0)
    monkeypatch.setattr(health_probe, "RECENT_SECONDS", 3600)
    assert (await router.http.get("/health_generate")).status_code == 200


async def test_tokenize_and_detokenize_agree_with_transformers(router, oracle):
    texts = ["Hello, 世界<|im_end|>", ""]
    ids = [oracle.encode(text) for text in texts]
    assert await router.post("/tokenize", prompt=texts[0]) == {
        "tokens": ids[0],
        "count": len(ids[0]),
        "max_model_len": LIMITS.context_length,
    }
    batch = await router.post("/v1/tokenize", prompt=texts, model=MODEL_NAME, messages=None)
    assert (batch["tokens"], batch["count"]) == (ids, [len(ids[0]), 0])
    ask = [{"role": "user", "content": "Hi"}]
    expected = oracle.apply_chat_template(ask, add_generation_prompt=True, return_dict=False)
    assert (await router.post("/tokenize", messages=ask))["tokens"] == expected

    assert await router.post("/detokenize", tokens=ids[0]) == {"text": "Hello, 世界"}
    assert (await router.post("/detokenize", tokens=ids, skip_special_tokens=False))[
        "text"
    ] == texts
    request = pb.DetokenizeRequest(token_ids=ids[0], keep_special_tokens=True)
    assert (
        await inference_pb2_grpc.InferenceStub(router.channel).Detokenize(request)
    ).text == texts[0]
    assert (await router.http.post("/detokenize", json={"tokens": [-1]})).status_code == 400
