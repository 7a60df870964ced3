"""Real processes that die, freeze or drain under requests. No answer may fail or change."""

import asyncio
import itertools
import signal

import aiohttp
import pytest
import pytest_asyncio

from benchmarks.rig.asks import RequestFailed
from benchmarks.rig.caller import calling
from benchmarks.rig.checkpoints import save_adapter, save_tiny_chat_model
from benchmarks.rig.deployment import deployed
from tests.cluster.stage import CHUNK, LONG, SHORT, Stage, uncached
from tests.support import step_limits

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    model, limits = save_tiny_chat_model(folder / "model"), step_limits.StepLimits(folder)
    adapter = save_adapter(folder / "adapter", model)
    flags = [f"--chunked-prefill-size={CHUNK}", "--max-total-tokens=8192", step_limits.FLAG]
    routers = [[], ["--disaggregate=never", "--routing-policy=round_robin"]]
    with deployed(model, folder, flags, routers, environment=limits.environment) as fleet:
        await fleet.until_idle()
        async with calling(fleet.routers[0]) as usual, calling(fleet.routers[1]) as direct:
            await direct.post("/load_lora_adapter", lora_name="tuned", lora_path=str(adapter))
            stage = Stage(fleet, limits, usual, direct)
            await stage.rehearse()
            yield stage


@pytest_asyncio.fixture(loop_scope="module")
async def stage(shared_stage):
    yield shared_stage
    shared_stage.limits.lift(shared_stage.fleet.workers)
    await shared_stage.fleet.until_idle()
    assert not shared_stage.fleet.tracebacks()


async def id_of(stage, worker):
    return (await stage.fleet.rows())[worker]["id"]


async def bring_back(stage, worker, fault):
    if fault == signal.SIGKILL:
        await stage.fleet.restart(worker)
    else:
        await stage.fleet.until_state("down", worker)
        worker.send(signal.SIGCONT)


async def test_the_requests_use_what_they_claim_to(stage):
    grammar, tool_call = map(stage.undisturbed, SHORT)
    assert grammar.choices[0] != grammar.choices[1]
    assert grammar.choices[0].text.replace(" ", "").isalpha()
    assert tool_call.choices[1].calls.startswith('record{"a":')
    for change in ({"adapter": ""}, {"sampling": {"temperature": 1, "n": 2}}):
        assert await stage.usual.ask(uncached(SHORT[0], **change)) != grammar


FAULTS = [
    pytest.param(signal.SIGKILL, LONG, id="killed"),
    pytest.param(signal.SIGSTOP, LONG[::-1], id="frozen", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("fault", "long"), FAULTS)
async def test_a_decode_worker_is_lost_at_every_stage(stage, fault, long):
    victim, survivor = stage.fleet.decode
    survivor_id = await id_of(stage, survivor)
    calls = await stage.hold_mid_transfer(long[0])
    calls += await stage.hold_mid_prefill(long[1])
    calls += await stage.hold_mid_stream()
    victim.send(fault)
    await stage.fleet.until_state("down", victim)
    await stage.finish(calls)
    await bring_back(stage, victim, fault)

    for pair in zip(calls[::2], calls[1::2], strict=True):
        assert sorted(call.answer.migrations for call in pair) == [0, 1]
    assert {call.answer.decode_worker for call in calls} == {survivor_id}


@pytest.mark.parametrize(("fault", "long"), FAULTS)
async def test_a_prefill_worker_is_lost_at_every_stage(stage, fault, long):
    fleet, (victim, survivor) = stage.fleet, stage.fleet.prefill
    survivor_id = await id_of(stage, survivor)
    failures = sum(await stage.counts(fleet.decode, "transfer_failures_total"))
    prompts = await stage.hold_mid_transfer(long[0])
    prompts += await stage.hold_mid_prefill(long[1])
    streams = await stage.hold_mid_stream()
    victim.send(fault)
    await fleet.until_state("down", victim)
    await stage.finish(prompts + streams)
    await bring_back(stage, victim, fault)

    # Only the victim's two: the survivor stood in one step for longer, and is merely busy.
    assert sum(await stage.counts(fleet.decode, "transfer_failures_total")) == failures + 2
    assert not any(call.answer.migrations for call in prompts + streams)
    for router in fleet.routers:
        assert f"{survivor_id} at {survivor.address} is down" not in router.log.read_text()
        assert f"at {victim.address} is down" in router.log.read_text()


async def test_with_no_prefill_worker_decode_computes_the_prompts(stage):
    fleet = stage.fleet
    interrupted = await stage.hold_mid_transfer(LONG[0])
    for worker in fleet.prefill:
        worker.send(signal.SIGKILL)
    await stage.finish(interrupted)
    await stage.finish([later := stage.usual.start(uncached(LONG[1]))])
    assert not later.answer.prefill_worker

    await fleet.restart(*fleet.prefill)
    await stage.finish([again := stage.usual.start(uncached(LONG[1]))])
    assert again.answer.prefill_worker


async def test_an_abort_by_id_works_through_the_other_router(stage):
    streams = await stage.hold_mid_stream()
    for call in streams[::2]:
        await stage.usual.post("/abort_request", rid=call.ask.id)
        answer = await call.task
        assert {choice.finish for choice in answer.choices.values()} == {"abort"}
        assert answer.is_start_of(stage.undisturbed(call.ask))
    await stage.finish(streams[1::2])


@pytest.mark.slow
async def test_a_rolling_restart_of_every_worker_fails_no_request(stage):
    fleet, is_over = stage.fleet, False

    async def keep_asking(caller):
        for ask in itertools.cycle(LONG + SHORT):
            if is_over:
                return
            assert await caller.ask(uncached(ask)) == stage.undisturbed(ask)

    streams = await stage.hold_mid_stream()
    async with asyncio.TaskGroup() as group:
        group.create_task(keep_asking(stage.usual))
        for pair in zip(fleet.prefill, fleet.decode, strict=True):
            for worker in pair:
                worker.send(signal.SIGTERM)
            await stage.finish(streams)
            assert await fleet.restart(*pair) == [0, 0]
        is_over = True
    assert sorted(call.answer.migrations for call in streams) == [0, 0, 1, 1]
    assert all(row["adapters"] == ["tuned"] for row in (await fleet.rows()).values())


async def test_a_router_finishes_its_streams_and_then_exits(stage):
    router = stage.fleet.routers[1]
    streams = await stage.hold_mid_stream()
    router.send(signal.SIGTERM)

    async def is_unready():
        async with aiohttp.request("GET", f"{router.url}/ready") as response:
            return response.status == 503

    await stage.fleet.until("the router is not ready", is_unready)
    for ask, code in zip(SHORT, (503, "UNAVAILABLE"), strict=True):
        with pytest.raises(RequestFailed, match=f"{code}: The router is shutting down"):
            await stage.direct.ask(ask)
    await stage.finish(streams)
    assert await router.exit_status() == 0
    router.start()
