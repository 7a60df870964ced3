"""The workers' series, passed on by the router so that one scrape target serves every query."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from typing import get_args

import grpc
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.v1 import metrics_pb2 as pb
from kvrelay_router.claim import Lobby
from kvrelay_router.fleet import Fleet
from kvrelay_router.worker_link import Role, State, WorkerLink

READ_SECONDS = 2.0  # for all workers at once; Prometheus gives a scrape 10 s by default

_WITHOUT_WORKER = (
    "kvrelay_requests_without_worker",
    "Requests that wait in the router for a worker that can run them.",
)

Readings = dict[WorkerLink, pb.ReadMetricsResponse | None]


class FleetMetrics:
    def __init__(self, fleet: Fleet, lobby: Lobby) -> None:
        self._fleet = fleet
        self._lobby: Lobby | None = lobby

    def count_waiting_in(self, registry: CollectorRegistry) -> None:
        """Among a process's own series, where the router has several."""
        if lobby := self._lobby:
            Gauge(*_WITHOUT_WORKER, registry=registry).set_function(lambda: lobby.waiting)
            self._lobby = None

    async def exposition(self, taken: Collection[str]) -> bytes:
        """A worker of another version may have a metric whose name is `taken`, which is left out.

        So is a worker that does not answer in time: stale values would pass for live ones.
        """
        links = {link.description.id: link for link in self._fleet.members}
        answers = await asyncio.gather(*map(_read, links.values()))
        readings = {
            link: answer
            for (worker_id, link), answer in zip(links.items(), answers, strict=True)
            if link.description.id == worker_id  # or it has restarted meanwhile
        }
        view = _RoutersView(self._fleet, self._lobby, readings)
        ours = {*taken, *(metric.name for metric in view.collect())}
        texts: dict[str, list[bytes]] = {}
        for reading in filter(None, readings.values()):
            for metric in reading.metrics:
                if metric.name not in ours:
                    texts.setdefault(metric.name, [metric.header]).append(metric.samples)
        return b"".join([generate_latest(view), *(b"".join(text) for text in texts.values())])


async def _read(link: WorkerLink) -> pb.ReadMetricsResponse | None:
    try:
        answer: pb.ReadMetricsResponse = await link.metrics.ReadMetrics(
            pb.ReadMetricsRequest(), timeout=READ_SECONDS
        )
    except (grpc.aio.AioRpcError, grpc.aio.UsageError):  # the latter once its link has closed
        return None
    return answer


class _RoutersView(Collector):
    def __init__(self, fleet: Fleet, lobby: Lobby | None, readings: Readings) -> None:
        self._fleet = fleet
        self._lobby = lobby
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        if self._lobby:
            yield GaugeMetricFamily(*_WITHOUT_WORKER, self._lobby.waiting)
        workers = GaugeMetricFamily(
            "kvrelay_workers", "Workers that this router knows of.", labels=["role", "state"]
        )
        counts = Counter((link.role, link.state) for link in self._fleet.links)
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
        for link, reading in self._readings.items():
            about = link.description
            up.add_metric([about.id, link.role], reading is not None)
            info.add_metric([about.id, link.role, link.address, about.backend, about.transport], 1)
        yield up
        yield info
