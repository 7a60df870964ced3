"""What metrics cost: throughput with and without them, and the CPU time spent in them.

Metrics have no switch, so a whole cluster runs in this process, where they can be cut out between
runs. Its services and the load then share one GIL, which can only add to the cost.
"""

import argparse
import asyncio
import contextlib
import gc
import random
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NoReturn
from unittest.mock import patch

import aiohttp
from prometheus_client import Counter, Gauge, Histogram

from benchmarks.servers import describe_machine
from kvrelay.config.settings import (
    DEFAULT_MODEL,
    EngineSettings,
    FleetSettings,
    GpuSettings,
    ModelSettings,
    RouterSettings,
    TransferSettings,
    WorkerSettings,
)
from kvrelay.core.addresses import bind_port
from kvrelay.engine.step_loop import StepLoop
from kvrelay.worker.main import listening_worker
from kvrelay.worker.timeline import Timeline
from kvrelay_decode.service import DECODE
from kvrelay_prefill.service import PREFILL
from kvrelay_router.dispatch.dispatcher import Dispatcher
from kvrelay_router.dispatch.worker_metrics import FleetMetrics
from kvrelay_router.entrypoints.server import serve_entrypoints
from kvrelay_router.serving.metrics import LoopCounter, LoopHistogram, RequestMeter, RouterMetrics
from kvrelay_router.workers.registry import WorkerRegistry

TARGET = 0.02

_PROMPT_TOKENS, _NEW_TOKENS, _SCRAPES = 80, 64, 50
_CUT_OUT: list[tuple[type, str]] = [
    (Counter, "inc"),
    (Gauge, "inc"),
    (Gauge, "dec"),
    (Histogram, "observe"),
    (LoopCounter, "inc"),
    (LoopHistogram, "observe"),
    (Timeline, "update"),
    (StepLoop, "_count"),
]
# Whole methods, so also the accounting that replies need whether or not there are metrics.
_TIMED: list[tuple[type, str]] = [
    (RequestMeter, "record"),
    (RequestMeter, "expect"),
    (RouterMetrics, "_conclude"),
    (Timeline, "update"),
    (Timeline, "end"),
    (StepLoop, "_count"),
]


@contextlib.asynccontextmanager
async def cluster(model: ModelSettings) -> AsyncIterator[str]:
    groups = model, EngineSettings(max_total_tokens=16384), GpuSettings(), TransferSettings()
    async with contextlib.AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(listening_worker(role, *groups, WorkerSettings()))
            for role in (PREFILL, DECODE)
        ]
        fleet = WorkerRegistry(FleetSettings(workers[0].address, workers[1].address, True))
        with bind_port("127.0.0.1", 0) as one, bind_port("127.0.0.1", 0) as two:
            settings = RouterSettings(port=one.getsockname()[1], grpc_port=two.getsockname()[1])
        dispatcher = Dispatcher(fleet, settings)
        engine = await stack.enter_async_context(serve_entrypoints(dispatcher, model, settings))
        engine.metrics.of_workers = FleetMetrics(fleet, dispatcher.filter).exposition
        for duty in (fleet.follow(), *(worker.run() for worker in workers)):
            stack.callback(asyncio.create_task(duty).cancel)
        while not fleet.can_generate:
            await fleet.next_change()
        gc.freeze()  # as the services do
        yield f"http://127.0.0.1:{settings.port}"


class Load:
    def __init__(self, session: aiohttp.ClientSession, streams: int, scrape_seconds: float) -> None:
        self._session = session
        self._streams = streams
        self._scrape_seconds = scrape_seconds
        self._random = random.Random(0)

    async def tokens_per_second(self) -> float:
        started = time.perf_counter()
        await asyncio.gather(*(self._stream() for _ in range(self._streams)))
        return self._streams * _NEW_TOKENS / (time.perf_counter() - started)

    async def with_metrics(self) -> float:
        scraping = asyncio.create_task(self._keep_scraping())
        try:
            return await self.tokens_per_second()
        finally:
            scraping.cancel()

    async def without_metrics(self) -> float:
        with replaced(_CUT_OUT, lambda name, method: lambda *_: None):
            return await self.tokens_per_second()

    async def scrape(self) -> None:
        async with self._session.get("/metrics") as response:
            await response.read()

    async def _keep_scraping(self) -> NoReturn:
        await asyncio.sleep(self._random.uniform(0, self._scrape_seconds))
        while True:
            await self.scrape()
            await asyncio.sleep(self._scrape_seconds)

    async def _stream(self) -> None:
        prompt = self._random.choices(range(100), k=_PROMPT_TOKENS)
        fields = {"prompt": prompt, "max_tokens": _NEW_TOKENS, "ignore_eos": True, "stream": True}
        async with self._session.post("/v1/completions", json=fields) as response:
            await response.read()


@contextlib.contextmanager
def replaced(methods: list[tuple[type, str]], by: Callable[[str, Any], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name in methods:
            stand_in = by(owner.__name__, getattr(owner, name))
            stack.enter_context(patch.object(owner, name, stand_in))
        yield


async def time_in_metrics(load: Load) -> tuple[dict[str, float], float, float]:
    """For one run: CPU seconds by class, the clock's own included; in all; and on the wall."""
    spent: dict[str, float] = defaultdict(float)

    def timed(owner: str, method: Any) -> Any:
        def call(*arguments: Any) -> None:
            started = time.thread_time()
            method(*arguments)
            spent[owner] += time.thread_time() - started

        return call

    cpu, wall = time.process_time(), time.perf_counter()
    with replaced(_TIMED, timed):
        await load.tokens_per_second()
    return spent, time.process_time() - cpu, time.perf_counter() - wall


async def measure(options: argparse.Namespace) -> None:
    async with (
        cluster(ModelSettings(options.model, load_format=options.load_format)) as url,
        aiohttp.ClientSession(url, raise_for_status=True) as session,
    ):
        load = Load(session, options.streams, options.scrape_seconds)
        await load.with_metrics()
        ratios, rates = [], []
        for pair in range(options.pairs):  # each goes first in turn, so that a drift cancels
            order = [load.with_metrics, load.without_metrics][:: -1 if pair % 2 else 1]
            rate = {run: await run() for run in order}
            ratios.append(rate[load.with_metrics] / rate[load.without_metrics])
            rates.append(rate[load.with_metrics])
        spent, cpu, wall = await time_in_metrics(load)
        started = time.process_time()
        for _ in range(_SCRAPES):
            await load.scrape()
        scrape = (time.process_time() - started) / _SCRAPES

    tokens, recording = options.streams * _NEW_TOKENS, sum(spent.values())
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"{options.streams} streams at {statistics.median(rates):.0f} tokens/s", end="; ")
    print(f"{describe_machine()}; the target is a cost under {TARGET:.0%}")
    print(f"throughput with metrics over without, {len(ratios)} pairs:", end=" ")
    print(f"{statistics.mean(ratios):.3f} ± {error:.3f} ({min(ratios):.3f}-{max(ratios):.3f})")
    for owner, seconds in spent.items():
        print(f"{owner}: {seconds / tokens * 1e6:.2f} µs a token")
    print(f"a scrape of the router and two workers: {scrape * 1e3:.1f} ms")
    total = recording + scrape * wall / options.scrape_seconds
    print(f"with a scrape every {options.scrape_seconds:g} s:", end=" ")
    print(f"{total / cpu:.2%} of the CPU time, and {total / wall:.2%} of one core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--load-format", choices=["auto", "dummy"], default="auto")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--scrape-seconds", type=float, default=5.0)
    options = parser.parse_args()
    if options.pairs < 2 or options.streams < 1 or not options.scrape_seconds > 0:
        parser.error("--pairs must be at least 2, and --streams and --scrape-seconds above 0")
    asyncio.run(measure(options))


if __name__ == "__main__":
    main()
