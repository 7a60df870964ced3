"""The workers' series, passed on by the router so that one scrape target serves every query."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from typing import get_args

import grpc
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from kvrelay.telemetry.prometheus import Collected
from kvrelay.v1 import metrics_pb2 as pb
from kvrelay_router.dispatch.eligibility import WorkerFilter
from kvrelay_router.workers.client import State, WorkerClient
from kvrelay_router.workers.registry import WorkerRegistry
from kvrelay_router.workers.state import Role

READ_SECONDS = 2.0  # for all workers at once; Prometheus gives a scrape 10 s by default

_WITHOUT_WORKER = (
    "kvrelay_requests_without_worker",
    "Requests that wait in the router for a worker that can run them.",
)

Readings = dict[WorkerClient, pb.ReadMetricsResponse | None]


class FleetMetrics:
    def __init__(self, registry: WorkerRegistry, worker_filter: WorkerFilter) -> None:
        self._registry = registry
        self._filter: WorkerFilter | None = worker_filter

    def count_waiting_in(self, collectors: CollectorRegistry) -> None:
        """Moves the gauge of waiting requests to this process's series, in a router of several."""
        if worker_filter := self._filter:
            Gauge(*_WITHOUT_WORKER, registry=collectors).set_function(lambda: worker_filter.waiting)
            self._filter = None

    async def exposition(self, taken: Collection[str]) -> bytes:
        """A worker's metric is left out if its name is `taken` by one of the router's own.

        So is a worker that does not answer in time: stale values would pass for live ones.
        """
        workers = {worker.id: worker for worker in self._registry.members}
        answers = await asyncio.gather(*map(_read, workers.values()))
        readings = {
            worker: answer
            for (worker_id, worker), answer in zip(workers.items(), answers, strict=True)
            if worker.id == worker_id  # or it has restarted meanwhile
        }
        view = Collected(lambda: self._own_metrics(readings))
        ours = {*taken, *(metric.name for metric in view.collect())}
        texts: dict[str, list[bytes]] = {}
        for reading in filter(None, readings.values()):
            for metric in reading.metrics:
                if metric.name not in ours:
                    texts.setdefault(metric.name, [metric.header]).append(metric.samples)
        return b"".join([generate_latest(view), *(b"".join(text) for text in texts.values())])

    def _own_metrics(self, readings: Readings) -> Iterator[Metric]:
        if self._filter:
            yield GaugeMetricFamily(*_WITHOUT_WORKER, self._filter.waiting)
        workers = GaugeMetricFamily(
            "kvrelay_workers", "Workers that this router knows of.", labels=["role", "state"]
        )
        counts = Counter((worker.role, worker.state) for worker in self._registry.clients)
        for role in get_args(Role):
            for state in get_args(State):
                workers.add_metric([role, state], counts[role, state])
        yield workers

        up = GaugeMetricFamily(
            "kvrelay_worker_up", "1 if it gave its metrics in time.", labels=["worker", "role"]
        )
        info = GaugeMetricFamily(
            "kvrelay_worker_info",
            "Always 1.",
            labels=["worker", "role", "address", "backend", "transport"],
        )
        mismatch = GaugeMetricFamily(
            "kvrelay_worker_weights_mismatch",
            "1 if the files of its weights or adapters were overwritten, or cannot be loaded.",
            labels=["worker", "role"],
        )
        for worker, reading in readings.items():
            about = worker.description
            up.add_metric([about.id, worker.role], reading is not None)
            info.add_metric(
                [about.id, worker.role, worker.address, about.backend, about.transport], 1
            )
            mismatch.add_metric([about.id, worker.role], bool(worker.weights_problem))
        yield from (up, info, mismatch)


async def _read(worker: WorkerClient) -> pb.ReadMetricsResponse | None:
    try:
        answer: pb.ReadMetricsResponse = await worker.metrics.ReadMetrics(
            pb.ReadMetricsRequest(), timeout=READ_SECONDS
        )
    except (grpc.aio.AioRpcError, grpc.aio.UsageError):  # the latter once its channel has closed
        return None
    return answer
