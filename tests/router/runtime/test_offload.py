"""Large work takes turns off the event loop, and smaller work does not wait for it."""

import asyncio
import sys
import threading
import weakref
from contextlib import asynccontextmanager
from functools import partial

import pytest

from kvrelay_router.runtime.offload import offload


class Body:
    pass


@asynccontextmanager
async def long_job_running():
    started, finish = threading.Event(), threading.Event()
    job = asyncio.create_task(offload(lambda: (started.set(), finish.wait()), seconds=10))
    try:
        await asyncio.to_thread(started.wait)
        yield
    finally:
        finish.set()
        await job


async def test_smaller_work_passes_a_long_job_and_another_long_one_waits():
    async with long_job_running():
        second = asyncio.create_task(offload(threading.get_ident, seconds=10))
        threads = [await offload(threading.get_ident, seconds) for seconds in (0.001, 0.01, 0.1)]
        assert not second.done()
    assert threads[0] == threading.get_ident()
    assert len({*threads, await second}) == 4


async def test_a_cancelled_job_never_runs_and_lets_go_of_its_request():
    ran, body = [], Body()
    kept = weakref.ref(body)
    async with long_job_running():
        waiting = asyncio.create_task(offload(partial(ran.append, body), seconds=10))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        del body, waiting
        assert kept() is None
    await offload(list, seconds=10)
    assert not ran


async def test_a_failed_job_raises_to_its_caller_and_keeps_nothing():
    kept = []

    def fail():
        body = Body()
        kept.append(weakref.ref(body))
        raise ValueError("bad input")

    with pytest.raises(ValueError, match="bad input") as failure:
        await offload(fail, seconds=10)
    assert failure.value.__traceback__ and kept[0]() is None


async def test_the_loop_gets_the_gil_back_sooner_only_while_a_job_runs():
    usual = sys.getswitchinterval()
    assert await offload(sys.getswitchinterval, seconds=10) < usual / 5
    assert sys.getswitchinterval() == usual
