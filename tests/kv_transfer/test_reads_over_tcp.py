"""Over TCP, as over RDMA, a NIXL read goes on after it is posted. The holder is a real process."""

import asyncio
import signal
from types import SimpleNamespace

import psutil
import pytest

from kvrelay.kv_transfer import puller
from kvrelay.kv_transfer.nixl_transport import NixlReader
from kvrelay_decode.service import DECODE
from tests.support.gates import StepGate
from tests.support.in_process import pages, routed, running_worker, until
from tests.support.processes import free_ports, running
from tests.support.tiny_models import random_tokens

POOL_PAGES = 64
PROMPTS = [random_tokens(100, seed) for seed in range(7)]


@pytest.fixture
async def over_tcp(tiny_model, tmp_path, monkeypatch):
    """The cluster, its prefill process, and the undisturbed answers."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    flags = ("--model", tiny_model, "--transport", "nixl", "--max-total-tokens", 4096)
    with (
        free_ports(1) as (port,),
        running(tmp_path / "log", "prefill", "--port", port, *flags) as process,
    ):
        holder = SimpleNamespace(address=f"127.0.0.1:{port}")
        async with (
            running_worker(DECODE, tiny_model, "nixl", max_total_tokens=16 * POOL_PAGES) as decode,
            routed(holder, decode) as cluster,
        ):
            answers = [await cluster.generate(prompt, cache_salt="calm") for prompt in PROMPTS]
            assert all(answer.route.transferred_tokens == 99 for answer in answers)
            monkeypatch.setattr(puller, "READ_SECONDS", 1)
            try:
                yield cluster, process, [answer.tokens for answer in answers]
            finally:
                process.kill()


def freeze_before_reads(process, monkeypatch):
    """Returns the pages that the reads were meant for."""
    read, targets = NixlReader.read, []

    async def read_from_frozen(reader, ticket, remote, local):
        process.send_signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        targets.extend(local)
        await read(reader, ticket, remote, local)

    monkeypatch.setattr(NixlReader, "read", read_from_frozen)
    return targets


async def test_bytes_that_arrive_after_a_thaw_harm_nobody(over_tcp, monkeypatch):
    cluster, process, undisturbed = over_tcp
    decode, targets = cluster.decode, freeze_before_reads(process, monkeypatch)
    assert (await cluster.generate(PROMPTS[0])).tokens == undisturbed[0]
    assert pages(decode).quarantined == len(targets) > 0

    decode.engine.pool.raw[targets] = 0
    steps = StepGate(decode, allowed=8)
    monkeypatch.setattr("kvrelay_router.routing.placement.Placement.pull_threshold", lambda *_: 0)
    others = asyncio.gather(*(cluster.generate(prompt) for prompt in PROMPTS[1:]))
    await until(lambda: steps.held)
    process.send_signal(signal.SIGCONT)
    await until(lambda: not pages(decode).quarantined)
    assert decode.engine.pool.raw[targets].any()  # they did arrive
    steps.allow()
    assert [answer.tokens for answer in await others] == undisturbed[1:]


@pytest.mark.slow
async def test_a_frozen_holder_keeps_few_pages_and_its_death_frees_them(over_tcp, monkeypatch):
    cluster, process, undisturbed = over_tcp
    freeze_before_reads(process, monkeypatch)
    answers = await asyncio.gather(*(cluster.generate(prompt) for prompt in PROMPTS))
    assert [answer.tokens for answer in answers] == undisturbed
    assert 0 < pages(cluster.decode).quarantined <= POOL_PAGES / 8
    process.kill()
    await until(lambda: not pages(cluster.decode).quarantined + pages(cluster.decode).in_use)
