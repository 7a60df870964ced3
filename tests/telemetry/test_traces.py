"""What a real OTLP receiver gets. Here every service shares one process, and so one exporter."""

import asyncio
import json
import logging
import secrets
import sys
from collections import Counter

import pytest

from kvrelay.config.settings import LogSettings
from kvrelay.errors import SetupError
from kvrelay.kv_transfer.grpc_transport import GrpcReader
from kvrelay.kv_transfer.transport import PullFailed
from kvrelay.telemetry.collector import collector_at, start_tracing
from kvrelay.telemetry.logs import _JsonFormatter
from kvrelay.telemetry.spans import Tracer, install_tracer, tracer
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.support.gates import StepGate
from tests.support.otlp import CALLERS_SPAN, receiving, root_of, traceparent
from tests.support.routing import until
from tests.support.tiny_models import random_tokens
from tests.telemetry.entrypoints import body, served_site

PROMPT = random_tokens(100, seed=0)


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver
        tracer().close()
        install_tracer(Tracer())


@pytest.fixture
def json_log(caplog):
    caplog.handler.setFormatter(_JsonFormatter("test"))
    for package in ("kvrelay", "kvrelay_router", "kvrelay_router.access"):
        caplog.set_level(logging.DEBUG, package)
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def trace_to(endpoint, ratio=1.0):
    start_tracing("test", LogSettings(otlp_traces_endpoint=endpoint, trace_sample_ratio=ratio))


def flush():
    assert tracer()._provider.force_flush()


def stages(spans):
    """The spans' names, each prefixed with its worker's role."""
    roles = (span.attributes.get("worker", "").partition("-")[0] for span in spans)
    return Counter(f"{role} {span.name}".strip() for role, span in zip(roles, spans, strict=True))


async def post(router, trace_id, fields, path="/generate", flags="01"):
    headers = {"traceparent": traceparent(trace_id, flags), "tracestate": "vendor=7"}
    return await router.http.post(path, json=fields, headers=headers)


@pytest.mark.parametrize("over", ["http", "grpc"])
async def test_a_request_is_one_trace_under_its_callers(tiny_model, receiver, over):
    trace_to(receiver.url if over == "http" else receiver.grpc_target)
    trace_id = secrets.token_hex(16)
    async with served_site(tiny_model, "prefill", "decode") as (site, router):
        if over == "http":
            await post(router, trace_id, body(PROMPT, rid="mine"))
        else:
            request = pb.GenerateRequest(request_id="mine", input_ids={"ids": PROMPT})
            request.sampling.max_new_tokens, request.sampling.ignore_eos = 4, True
            metadata = [("traceparent", traceparent(trace_id)), ("tracestate", "vendor=7")]
            async for _ in InferenceStub(router.channel).Generate(request, metadata=metadata):
                pass
        pulled = site.workers[1].puller.counters.bytes["grpc"]
    flush()

    spans = receiver.trace(trace_id)
    assert len(spans) == len(receiver.spans)
    root = root_of(spans)
    assert (root.name, root.parent) == ("generate" if over == "http" else "grpc", CALLERS_SPAN)
    assert stages(spans) == Counter(
        [
            *(root.name, "decode attempt", "decode queue", "decode pull", "prefill queue"),
            *("prefill prefill", "transfer", "decode decode"),
        ]
    )
    assert {(s.attributes["request_id"], s.state, s.has_failed) for s in spans} == {
        ("mine", "vendor=7", False)
    }
    assert root.attributes == {
        "request_id": "mine",
        "outcome": "length",
        "prompt_tokens": 100,
        "output_tokens": 4,
        "cached_tokens": 0,
        "transferred_tokens": 99,
        "migrations": 0,
    }
    last = {span.name: span for span in spans}
    assert last["transfer"].attributes["bytes"] == pulled
    assert last["prefill"].attributes["missing_tokens"] == 99
    assert last["decode"].attributes["output_tokens"] == 4
    assert last["pull"].start < last["prefill"].end < last["transfer"].end < last["decode"].start


async def test_choices_and_a_lost_worker_stay_in_the_trace(tiny_model, receiver):
    trace_to(receiver.url)
    trace_id = secrets.token_hex(16)
    async with served_site(tiny_model, "decode", "decode") as (site, router):
        gates = {worker.description.id: StepGate(worker, 6) for worker in site.workers}
        fields = body(PROMPT, 30, sampling_params={"n": 3})
        answer = asyncio.create_task(post(router, trace_id, fields))
        await until(lambda: any(gate.held for gate in gates.values()))
        lost, survivor = sorted(gates, key=lambda name: not gates[name].held)
        await until(lambda: len(site.worker(lost).engine.loop.scheduler.active) == 3)
        await site.stop(site.worker(lost))
        gates[survivor].allow()
        assert (await answer).status_code == 200
    flush()

    spans = receiver.trace(trace_id)
    root = root_of(spans)
    assert (root.attributes["output_tokens"], root.attributes["migrations"]) == (90, 3)
    assert not root.has_failed
    attempts = [s.attributes for s in spans if s.name == "attempt"]
    endings = [(each["worker"], each.get("error.type")) for each in attempts]
    assert endings == [(lost, "WorkerLost")] * 3 + [(survivor, None)] * 3


async def test_a_failed_pull_is_marked_and_logged_with_its_request(
    tiny_model, receiver, json_log, monkeypatch
):
    async def fail(*_):
        raise PullFailed("the cable is out")

    monkeypatch.setattr(GrpcReader, "read", fail)
    trace_to(receiver.url)
    trace_id = secrets.token_hex(16)
    async with served_site(tiny_model, "prefill", "decode") as (_, router):
        assert (await post(router, trace_id, body(PROMPT, rid='a "b"'))).status_code == 200
    flush()

    spans = receiver.trace(trace_id)
    assert not root_of(spans).has_failed
    assert {span.name for span in spans if span.has_failed} == {"pull", "transfer"}
    assert stages(spans)["decode prefill"] == 1
    assert b"cable" not in receiver.raw
    (line,) = [line for line in json_log() if "cable" in line["message"]]
    assert (line["request_id"], line["trace_id"]) == ('a "b"', trace_id)


async def test_batches_embeddings_refusals_and_hang_ups_are_traced(tiny_model, receiver):
    trace_to(receiver.url)
    batch, pooled, refused, left = (secrets.token_hex(16) for _ in range(4))
    async with served_site(tiny_model, "prefill", "decode") as (site, router):
        await post(router, batch, body([PROMPT[:20], PROMPT[20:]], rid=["one", "two"]))
        await post(router, pooled, {"input_ids": PROMPT[::-1]}, "/encode")
        assert (await post(router, refused, body([-1]))).status_code == 400
        gate = StepGate(site.workers[0])
        call = asyncio.create_task(post(router, left, body(PROMPT[::2])))
        await until(lambda: gate.held)
        call.cancel()
        await until(lambda: not site.workers[0].engine.loop.scheduler.active)
        gate.allow()
    flush()

    spans = receiver.trace(batch)
    attempts = {s.id: s.attributes["request_id"] for s in spans if s.parent == root_of(spans).id}
    assert sorted(attempts.values()) == ["one", "two"]
    assert all(s.attributes["request_id"] == attempts[s.parent] for s in spans if s.name == "pull")
    assert root_of(receiver.trace(pooled)).attributes["prompt_tokens"] == 100
    assert stages(receiver.trace(pooled))["prefill prefill"] == 1
    assert [span.attributes["outcome"] for span in receiver.trace(refused)] == ["invalid"]
    assert root_of(receiver.trace(left)).attributes["outcome"] == "cancelled"
    assert {"decode pull", "prefill prefill"} <= stages(receiver.trace(left)).keys()


async def test_the_callers_choice_to_sample_wins_over_the_ratio(tiny_model, receiver, caplog):
    trace_to(receiver.url, ratio=0)
    wanted, unwanted = secrets.token_hex(16), secrets.token_hex(16)
    async with served_site(tiny_model, "decode") as (_, router):
        await post(router, wanted, body(PROMPT))
        await post(router, unwanted, body(PROMPT), flags="00")
        await router.post("/generate", **body(PROMPT))
        for garbled in ({"traceparent": "junk"}, {"traceparent": traceparent(unwanted, "00")}):
            headers = garbled | {"tracestate": "junk"}
            response = await router.http.post("/generate", json=body(PROMPT), headers=headers)
            assert response.status_code == 200
    flush()
    assert {span.trace_id for span in receiver.spans} == {wanted}
    assert "junk" not in caplog.text


async def test_without_the_flag_lines_have_the_request_id_and_nothing_is_traced(
    tiny_model, receiver, json_log, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    start_tracing("test", LogSettings())
    async with served_site(tiny_model, "prefill", "decode") as (_, router):
        calls = (post(router, "1" * 32, body(PROMPT[i:], rid=f"r{i}")) for i in range(3))
        await asyncio.gather(*calls)
    assert type(tracer()) is Tracer
    assert not receiver.spans
    lines = json_log()
    for words in ("total_ms=", "Stage decode", "Stage prefill"):
        ids = sorted(line["request_id"] for line in lines if words in line["message"])
        assert ids == ["r0", "r1", "r2"]
    assert not any("trace_id" in line for line in lines)
    assert not any("request_id" in line for line in lines if "is ready" in line["message"])


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("http://tempo:4318", ("http", "http://tempo:4318/v1/traces")),
        ("https://example.com/otlp/v1/traces", ("http", "https://example.com/otlp/v1/traces")),
        ("localhost:4317", ("grpc", "localhost:4317")),
        ("grpcs://[::1]:4317", ("grpcs", "[::1]:4317")),
    ],
)
def test_the_endpoints_form_names_its_protocol(endpoint, expected):
    assert collector_at(endpoint) == expected


@pytest.mark.parametrize(
    "endpoint", ["tempo", "tempo:x", "http://", "ftp://a:1", "a:1/v1/traces", "http://u:hush@a:1"]
)
def test_another_endpoint_is_refused(endpoint):
    with pytest.raises(SetupError, match="--otlp-traces-endpoint") as refusal:
        collector_at(endpoint)
    assert "hush" not in str(refusal.value)


def test_a_missing_extra_is_named(receiver, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvrelay.telemetry.otlp", None)
    with pytest.raises(SetupError, match=r"kvrelay\[tracing\]"):
        trace_to(receiver.url)
