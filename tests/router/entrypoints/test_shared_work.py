"""Routes that cost a caller nothing do their work once for all who call at the same time."""

import asyncio
import threading

import pytest

from kvrelay_router.entrypoints.http.openapi import DescribedApp
from kvrelay_router.runtime.coalescing import Coalesced
from kvrelay_router.runtime.siblings import Siblings
from tests.router.harness import until

pytestmark = pytest.mark.asyncio(loop_scope="module")


class HeldRead:
    def __init__(self, result=None):
        self.result = result
        self.runs = 0
        self.release = asyncio.Event()

    async def __call__(self, *arguments, **options):
        self.runs += 1
        run = self.runs
        await self.release.wait()
        return run if self.result is None else self.result


@pytest.mark.parametrize("path", ["/workers", "/metrics", "/ready"])
async def test_simultaneous_callers_share_a_round_of_questions(router, monkeypatch, path):
    owner, name, result = {
        "/workers": (router.cluster, "workers", []),
        "/metrics": (router.engine.metrics, "of_workers", b""),
        "/ready": (Siblings, "ask", {}),
    }[path]
    read, callers, wait = HeldRead(result), [], Coalesced.__call__
    monkeypatch.setattr(owner, name, read)
    monkeypatch.setattr(Coalesced, "__call__", lambda self: callers.append(self) or wait(self))
    calls = asyncio.gather(*(router.http.get(path) for _ in range(30)))
    await until(lambda: len(callers) == 30 and read.runs)
    assert read.runs == 1
    read.release.set()
    assert {answer.status_code for answer in await calls} == {200}
    assert read.runs <= 2


async def test_a_late_caller_gets_a_later_reading_whoever_hangs_up():
    read = HeldRead()
    shared = Coalesced(read)
    first = asyncio.create_task(shared())
    await until(lambda: read.runs)
    leaving, staying = asyncio.create_task(shared()), asyncio.create_task(shared())
    await asyncio.sleep(0)
    leaving.cancel()
    read.release.set()
    assert (await first, await staying) == (1, 2)


async def test_the_openapi_document_is_made_once_and_off_the_loop(router, monkeypatch):
    threads, make = [], DescribedApp.openapi
    monkeypatch.setattr(
        DescribedApp, "openapi", lambda app: threads.append(threading.current_thread()) or make(app)
    )
    answers = await asyncio.gather(*(router.http.get("/openapi.json") for _ in range(5)))
    assert all("/generate" in answer.json()["paths"] for answer in answers)
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
