"""Pages that leave the pool for host memory come back bit for bit."""

import asyncio

import pytest
import torch

from kvrelay.engine.host_pool import HostPool
from kvrelay.errors import SetupError
from kvrelay.worker.metrics import _WorkerCollector
from kvrelay_decode.service import DECODE
from tests.support.gates import decoded_together
from tests.support.in_process import counters, in_process_cluster, running_worker, until
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(100, seed=0)
SAMPLED = {"temperature": 1.0, "seed": 3}
SMALL_POOL = {"max_total_tokens": 256, "host_cache_gb": 0.01}


def scheduler(worker):
    return worker.engine.loop.scheduler


async def push_out_of_the_pool(cluster):
    await cluster.generate(random_tokens(255, seed=1), 1)
    await cluster.settle()


class CopyGate:
    """Holds the copies of one direction just before their bytes move."""

    def __init__(self, monkeypatch, to_host):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        copy = HostPool.copy

        async def gated_copy(pool, direction, *places):
            if direction == to_host:
                self.reached.set()
                await self.opened.wait()
            await copy(pool, direction, *places)

        monkeypatch.setattr(HostPool, "copy", gated_copy)


@pytest.mark.parametrize("ranks", [1, 2])
async def test_an_evicted_prefix_comes_back_and_changes_no_bit(tiny_model, ranks):
    async with in_process_cluster(
        tiny_model, colocated=True, tp_size=ranks, **SMALL_POOL
    ) as cluster:
        cold = await cluster.generate(PROMPT, **SAMPLED)
        await push_out_of_the_pool(cluster)
        rows = counters(cluster.decode).prompt_rows
        again = await cluster.generate(PROMPT, **SAMPLED)
    assert (again.tokens, again.route.cached_tokens) == (cold.tokens, 96)
    assert counters(cluster.decode).prompt_rows - rows == 3
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in _WorkerCollector(cluster.decode).collect()
        for sample in family.samples
    }
    assert metrics["kvrelay_cache_hit_tokens_total", "host"] == 96
    assert metrics["kvrelay_host_pages", "cached"] == scheduler(cluster.decode).host_pages >= 6


async def test_a_peer_pulls_what_had_left_the_holders_pool(tiny_model):
    async with in_process_cluster(tiny_model, transport="nixl", prefill_only=SMALL_POOL) as cluster:
        cold = await cluster.generate(PROMPT)
        await push_out_of_the_pool(cluster)
        scheduler(cluster.decode).drop_cache()
        again = await cluster.generate(PROMPT)
    assert (again.tokens, again.route.transferred_tokens) == (cold.tokens, 99)
    assert scheduler(cluster.prefill).kv_manager.hit_tokens == {"pool": 0, "host": 96}


async def test_a_retracted_stream_goes_on_without_computing_its_pages_again(tiny_model):
    prompts = [random_tokens(20, seed) for seed in (2, 3)]
    async with in_process_cluster(tiny_model, colocated=True, **SMALL_POOL) as cluster:
        alone = [await cluster.generate(each, 200, "alone", **SAMPLED) for each in prompts]
        rows = counters(cluster.decode).prompt_rows
        requests = (cluster.generate(each, 200, **SAMPLED) for each in prompts)
        together = await decoded_together(cluster.decode, *requests)
    assert [answer.tokens for answer in together] == [answer.tokens for answer in alone]
    retractions = scheduler(cluster.decode).retractions
    assert retractions > 0
    assert counters(cluster.decode).prompt_rows - rows < 2 * 20 + 16 * retractions


async def test_a_stream_does_not_wait_for_anothers_pages_to_come_back(tiny_model, monkeypatch):
    async with in_process_cluster(tiny_model, colocated=True, **SMALL_POOL) as cluster:
        cold = await cluster.generate(PROMPT)
        await push_out_of_the_pool(cluster)
        restore = CopyGate(monkeypatch, to_host=False)
        returning = asyncio.create_task(cluster.generate(PROMPT))
        await restore.reached.wait()
        assert len((await cluster.generate([1], 100)).tokens) == 100
        assert not returning.done()
        restore.opened.set()
        assert (await returning).tokens == cold.tokens


async def test_after_a_flush_no_old_kv_is_used_in_any_tier(tiny_model, monkeypatch):
    async with in_process_cluster(tiny_model, colocated=True, **SMALL_POOL) as cluster:
        decode = scheduler(cluster.decode)
        cold = await cluster.generate(PROMPT)
        await push_out_of_the_pool(cluster)
        save = CopyGate(monkeypatch, to_host=True)
        late = asyncio.create_task(cluster.generate(random_tokens(255, seed=4), 1))
        await save.reached.wait()
        decode.drop_cache()  # with a save under way
        cluster.decode.engine.loop.wake()
        save.opened.set()
        await late
        again = await cluster.generate(PROMPT)
    assert (again.tokens, again.route.cached_tokens) == (cold.tokens, 0)
    assert decode.kv_manager.hit_tokens["host"] == 0


async def test_a_hang_up_while_pages_come_back_leaks_none(tiny_model, monkeypatch):
    async with in_process_cluster(tiny_model, colocated=True, **SMALL_POOL) as cluster:
        decode = scheduler(cluster.decode)
        await cluster.generate(PROMPT)
        await push_out_of_the_pool(cluster)
        restore = CopyGate(monkeypatch, to_host=False)
        returning = asyncio.create_task(cluster.generate(PROMPT))
        await restore.reached.wait()
        returning.cancel()
        await until(lambda: not decode.active)
        assert decode.cache.counts().quarantined == 6
        restore.opened.set()
    assert decode.cache.counts().quarantined == decode.kv_manager.host.slots.counts().in_use == 0


async def test_scattered_and_contiguous_pages_go_to_their_own_slots(tiny_model):
    async with running_worker(DECODE, tiny_model, max_total_tokens=128) as worker:
        pool = worker.engine.pool
    original = pool.raw.random_(generator=torch.Generator().manual_seed(0)).clone()
    host, slots = HostPool(pool, 9), [4, 3, 2, 8, 0]
    await host.copy(True, [2, 1, 0, 3, 7], slots)
    await host.copy(False, [5, 6, 7, 1, 2], slots)
    assert pool.raw.equal(original[[0, 3, 7, 3, 4, 2, 1, 0]])


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"host_cache_gb": 1e6}, "lower --host-cache-gb"),
        ({"host_cache_gb": 1e-9}, "raise --host-cache-gb"),
        ({"host_cache_gb": 0.01, "disable_radix_cache": True}, "drop --disable-radix-cache"),
    ],
)
async def test_a_tier_that_cannot_work_is_refused(tiny_model, options, advice):
    with pytest.raises(SetupError, match=advice):
        async with running_worker(DECODE, tiny_model, **options):
            pass
