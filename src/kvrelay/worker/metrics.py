"""A worker's Prometheus metrics. They are read when scraped, so they cost a step nothing."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar

import grpc
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvrelay.engine.features import TowerCounters
from kvrelay.security.metrics_port import MetricsPort
from kvrelay.telemetry.timeline import STAGE_BUCKETS
from kvrelay.v1.metrics_pb2_grpc import add_WorkerMetricsServicer_to_server
from kvrelay.wire import SILENCE_SECONDS
from kvrelay.worker.metrics_service import MetricsService
from kvrelay.worker.parts import Worker

_T = TypeVar("_T")
_Values = float | tuple[str, Mapping[str, float]]  # or a label's name, and a value for each


class _WorkerCollector(Collector):
    """It walks the scheduler's queues, so call it on the worker's event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._scheduler = worker.engine.loop.scheduler
        self._counters = worker.engine.loop.counters

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._work()
        yield from self._memory()
        yield from self._transfers()
        yield from self._tower()
        yield self._stages()

    def _load(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        sequences = {"running": len(scheduler.active), "waiting": len(scheduler.waiting)}
        limits = {
            "running": scheduler.config.max_running,
            "waiting": self._worker.engine.loop.limits.max_queued,
        }
        yield _gauge("sequences", "Sequences.", ("state", sequences))
        yield _gauge("sequences_limit", "The most sequences that it takes.", ("state", limits))
        yield _gauge(
            "queued_prompt_tokens", "Tokens still to compute or pull.", scheduler.backlog_tokens
        )

    def _work(self) -> Iterator[Metric]:
        counters = self._counters
        rows = {"prompt": counters.prompt_rows, "decode": counters.decode_rows}
        yield _counter("rows", "Rows run through the model.", ("kind", rows))
        yield _counter("steps", "Forward passes.", counters.steps)
        yield _counter("busy_seconds", "Time with a step under way.", counters.busy_seconds)
        yield _counter("draft_tokens", "Tokens guessed or forced ahead.", counters.draft_tokens)
        yield _counter("accepted_draft_tokens", "Those kept.", counters.accepted_draft_tokens)

    def _memory(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        pages = scheduler.cache.counts()._asdict()
        usage = (pages["in_use"] + pages["quarantined"]) / pages.pop("total")
        hits = scheduler.paging.hit_tokens | {"peer": self._worker.puller.counters.peer_hit_tokens}
        yield _gauge("pages", "KV pages.", ("state", pages))
        yield _gauge("kv_usage_ratio", "Share of the pages that cannot be evicted.", usage)
        yield _counter("cache_hit_tokens", "Tokens found in a cache.", ("tier", hits))
        yield _counter(
            "retractions", "Sequences sent back to wait for memory.", scheduler.retractions
        )
        if host := scheduler.paging.host:
            cached = scheduler.host_pages
            slots = {"cached": cached, "free": host.slots.total - cached}
            yield _gauge("host_pages", "The host tier's pages.", ("state", slots))

    def _transfers(self) -> Iterator[Metric]:
        pulls = self._worker.puller.counters
        pulled = {transport: pulls.bytes[transport] for transport in ("nixl", "grpc")}
        yield _counter("transfer_bytes", "KV pulled.", ("transport", pulled))
        yield _counter("transfer_reads", "Reads of pages from peers.", pulls.reads)
        yield _counter("transfer_seconds", "Time spent in those reads.", pulls.read_seconds)
        yield _counter("transfer_failures", "Pulls that failed.", pulls.failures)

    def _tower(self) -> Iterator[Metric]:
        features, intake = self._worker.features, self._worker.news.intake
        tower = features.counters if features else TowerCounters()
        items = {"tower": tower.runs, "cache": tower.cache_hits}
        yield _counter("vision_items", "Images and videos turned into rows.", ("source", items))
        yield _counter("vision_seconds", "Time spent in the vision tower.", tower.seconds)
        yield _counter("vision_input_bytes", "Tensors received for it.", intake.received_bytes)

    def _stages(self) -> Metric:
        family = HistogramMetricFamily(
            "kvrelay_stage_duration_seconds", "A sequence's stay in one stage.", labels=["stage"]
        )
        bounds = [*map(floatToGoString, STAGE_BUCKETS), "+Inf"]
        for stage, durations in self._worker.stage_durations.items():
            buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
            family.add_metric([stage], buckets, durations.seconds)
        return family


def _gauge(name: str, description: str, values: _Values) -> Metric:
    return _family(GaugeMetricFamily, name, description, values)


def _counter(name: str, description: str, values: _Values) -> Metric:
    return _family(CounterMetricFamily, name, description, values)


def _family(
    kind: type[CounterMetricFamily] | type[GaugeMetricFamily],
    name: str,
    description: str,
    values: _Values,
) -> Metric:
    if not isinstance(values, tuple):
        return kind(f"kvrelay_{name}", description, value=values)
    label, by_label = values
    family = kind(f"kvrelay_{name}", description, labels=[label])
    for label_value, value in by_label.items():
        family.add_metric([label_value], value)
    return family


def _read_on(loop: asyncio.AbstractEventLoop, read: Callable[[], _T]) -> _T:
    """From another thread. Raises TimeoutError if the loop is stuck."""

    async def run() -> _T:
        return read()

    return asyncio.run_coroutine_threadsafe(run(), loop).result(SILENCE_SECONDS)


class _FromAnotherThread(Collector):
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        return _read_on(self._loop, lambda: list(self._collector.collect()))


def offer_metrics(worker: Worker, server: grpc.aio.Server) -> None:
    """To routers."""
    service = MetricsService(worker.description, _WorkerCollector(worker))
    add_WorkerMetricsServicer_to_server(service, server)


def serve_metrics(
    worker: Worker, host: str, port: int, is_ready: Callable[[], bool] = lambda: True
) -> None:
    """To Prometheus itself. Call it on the worker's event loop."""
    registry = CollectorRegistry()
    registry.register(_FromAnotherThread(_WorkerCollector(worker)))
    ProcessCollector(namespace="kvrelay", registry=registry)
    loop = asyncio.get_running_loop()
    MetricsPort(host, port, registry, lambda: _read_on(loop, is_ready))
