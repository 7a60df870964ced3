"""The workers' series as a router exports them, against what the requests really did."""

import asyncio
import re
from pathlib import Path

from kvrelay.speculative.ngram import NgramLookup
from kvrelay.v1 import metrics_pb2 as pb
from kvrelay.worker.metrics import MetricsService
from kvrelay_router.dispatch import worker_metrics
from tests.support.fleets import reported
from tests.support.gates import StepGate
from tests.support.routing import until
from tests.support.speculation import draft_lengths
from tests.support.tiny_models import random_tokens
from tests.telemetry.entrypoints import body, scrape, served_site

PROMPT = random_tokens(100, seed=0)


async def test_queues_and_stages_follow_a_request(tiny_model):
    async with served_site(tiny_model, "prefill", "decode") as (site, router):
        prefill, decode = site.workers
        gate = StepGate(prefill)
        call = asyncio.create_task(router.post("/generate", **body(PROMPT, 5)))
        await until(lambda: gate.held)
        during = await scrape(router)
        gate.allow()
        await call
        after = await scrape(router)

    assert during.one("queued_prompt_tokens", worker=prefill.description.id, role="prefill") == 99
    assert during.one("kv_usage_ratio", role="decode") == 7 / 256
    assert during.values("workers", state="ready") == [1, 1]
    assert during.one("worker_info", role="decode", address=decode.address, transport="grpc") == 1
    assert after.values("queued_prompt_tokens") == after.values("kv_usage_ratio") == [0, 0]
    assert after.one("rows_total", role="prefill", kind="prompt") == 99
    assert after.one("rows_total", role="decode", kind="decode") == 5
    assert after.one("transfer_reads_total", role="decode") == 1
    assert after.one("request_preparation_seconds_count") == 1
    # queue, pull, prefill, decode
    assert after.values("stage_duration_seconds_count", role="prefill") == [1, 0, 1, 0]
    assert after.values("stage_duration_seconds_count", role="decode") == [1, 1, 0, 1]
    computing = after.one("stage_duration_seconds_sum", role="prefill", stage="prefill")
    waiting = after.one("stage_duration_seconds_sum", role="decode", stage="pull")
    assert 0 < after.one("busy_seconds_total", role="prefill") < computing < waiting
    assert waiting < after.one("time_to_first_token_seconds_sum")


async def test_names_are_unique_and_documented_and_the_routers_stay_its_own(tiny_model):
    async with served_site(tiny_model, "prefill", "decode", host_cache_gb=0.001) as (_, router):
        assert (await router.http.post("/generate", json=body([-1]))).status_code == 400
        seen = await scrape(router)
    names = [family.name for family in seen.families]
    assert len(names) == len(set(names))
    assert len(seen.values("process_resident_memory_bytes")) == 1
    assert len(seen.values("worker_process_resident_memory_bytes")) == 2
    assert seen.values("rejections_total") == [1, 0, 0]

    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    documented = set(re.findall(r"`([a-z_]+?)(?:_total)?[`{]", manual))
    ours = {name.removeprefix("kvrelay_") for name in names if not name.endswith("_created")}
    assert {name for name in ours if "process_" not in name} <= documented


async def test_drafts_are_counted_with_those_that_held(tiny_model, monkeypatch):
    flags = {"speculative_algorithm": "ngram", "disable_overlap_schedule": True}
    async with served_site(tiny_model, "decode", **flags) as (_, router):
        known = PROMPT + (await router.post("/generate", **body(PROMPT, 20)))["output_ids"]
        before = await scrape(router)

        def two_right_of_three(lookup, _):
            one, two, three = known[len(lookup._tokens) :][:3]
            return [one, two, three ^ 1]

        monkeypatch.setattr(NgramLookup, "continuation", two_right_of_three)
        draft_lengths(monkeypatch, 3)
        await router.post("/generate", **body(PROMPT, 14))  # 1, then four steps of 3, then 1
        after = await scrape(router)
    names = ("drafts_total", "draft_tokens_total", "accepted_draft_tokens_total", "steps_total")
    assert [after.one(name) - before.one(name) for name in names] == [4, 12, 8, 6]


async def test_hits_are_told_apart_by_tier(tiny_model):
    async with served_site(tiny_model, "prefill", "decode") as (site, router):
        prefill, _ = site.workers
        first = await router.post("/generate", **body(PROMPT, 30))
        prefill.engine.loop.scheduler.drop_cache()
        await reported(router.cluster, *site.workers)
        await router.post("/generate", **body([*PROMPT, *first["output_ids"], *PROMPT]))
        seen = await scrape(router)
    assert seen.one("cache_hit_tokens_total", role="decode", tier="pool") == 128
    assert seen.one("cache_hit_tokens_total", role="prefill", tier="peer") == 128
    assert seen.one("cache_hit_tokens_total", role="decode", tier="peer") == 0
    assert seen.one("cached_tokens_total") == 128


async def test_a_silent_worker_is_left_out_and_a_restarted_one_replaced(tiny_model, monkeypatch):
    read = MetricsService.ReadMetrics

    async def silent_on_prefill(service, request, context):
        if service._labels["role"] == "prefill":
            await asyncio.Event().wait()
        answer = await read(service, request, context)
        clash = b"# TYPE kvrelay_ready counter\n"  # as a later version might have
        answer.metrics.append(pb.MetricText(name="kvrelay_ready", header=clash))
        return answer

    monkeypatch.setattr(MetricsService, "ReadMetrics", silent_on_prefill)
    async with served_site(tiny_model, "prefill", "decode") as (site, router):
        await site.stop(old := site.workers[1])
        await until(lambda: not router.cluster.fleet.ready("decode"))
        call = asyncio.create_task(router.post("/generate", **body(PROMPT)))
        await until(lambda: router.cluster.dispatcher.filter.waiting)
        with monkeypatch.context() as impatient:
            impatient.setattr(worker_metrics, "READ_SECONDS", 0.05)
            without = await scrape(router)
        new = await site.start("decode", port=int(old.address.rpartition(":")[2]))
        await call
        seen = await scrape(router)

    assert without.one("workers", role="decode", state="down") == 1
    assert without.one("requests_without_worker") == 1
    assert (seen.one("worker_up", role="prefill"), seen.one("worker_up", role="decode")) == (0, 1)
    assert seen.values("steps_total") == seen.values("steps_total", worker=new.description.id)
    assert not seen.values("worker_info", worker=old.description.id)
    assert [family.type for family in seen.families if "kvrelay_ready" in family.name] == ["gauge"]
