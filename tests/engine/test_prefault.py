import asyncio
import contextlib
import ctypes
import mmap

import pytest

from kvrelay.engine import prefault
from kvrelay.engine.prefault import PoolPrefaulter
from tests.support.gates import StepGate
from tests.support.in_process import in_process_cluster, until
from tests.support.tiny_models import random_tokens

LONG_ENOUGH = 20  # looks at the pool


@pytest.fixture
def machine(monkeypatch):
    """Says whether a core is spare."""
    state = {"is_spare": True}
    monkeypatch.setattr(prefault, "_has_spare_core", lambda: state["is_spare"])
    monkeypatch.setattr(prefault, "_POLL_SECONDS", 0)
    return state


@contextlib.asynccontextmanager
async def prepared(model):
    async with in_process_cluster(model, colocated=True, max_total_tokens=100_000) as cluster:
        engine = cluster.decode.engine
        prefaulter = PoolPrefaulter(engine.pool, engine.loop.scheduler)
        task = asyncio.create_task(prefaulter.run())
        try:
            yield cluster, engine.pool, prefaulter
        finally:
            task.cancel()


def resident_bytes(pool):
    """By the system's own count."""
    size = pool.raw.numel()
    flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    start = ctypes.c_void_p(pool.raw.data_ptr())
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), flags) == 0
    return sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE


async def let_it_look():
    for _ in range(LONG_ENOUGH):
        await asyncio.to_thread(int)


async def test_an_idle_worker_maps_memory_ahead_of_its_pages_and_changes_none(tiny_model, machine):
    async with prepared(tiny_model) as (cluster, pool, prefaulter):
        await let_it_look()
        assert prefaulter.mapped_bytes == 0
        machine["is_spare"] = False
        for seed in range(40):
            await cluster.generate(random_tokens(200, seed=seed), 1)
        used = pool.pages - cluster.decode.engine.loop.scheduler.cache.counts().free
        written = pool.raw[:used].clone()
        await let_it_look()
        assert prefaulter.mapped_bytes == 0

        machine["is_spare"] = True
        wanted = (used + 16_384 // pool.page_size) * pool.page_bytes
        assert resident_bytes(pool) < wanted
        await until(lambda: prefaulter.mapped_bytes >= wanted)
        await let_it_look()
        assert wanted <= resident_bytes(pool) <= wanted + (4 << 20) < pool.raw.numel()
        assert pool.raw[:used].equal(written)


async def test_a_busy_worker_maps_none(tiny_model, machine):
    async with prepared(tiny_model) as (cluster, _, prefaulter):
        gate = StepGate(cluster.decode)
        request = asyncio.create_task(cluster.generate(random_tokens(100, seed=0), 1))
        await until(lambda: gate.held)
        await let_it_look()
        assert prefaulter.mapped_bytes == 0
        gate.allow()
        await request
        await until(lambda: prefaulter.mapped_bytes)
