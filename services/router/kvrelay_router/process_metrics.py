"""One scrape for all of a router's processes, whichever of them takes it."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric

from kvrelay.telemetry.prometheus import Collected
from kvrelay_router.runtime.siblings import Siblings

_Report = list[tuple[str, str, str, list[tuple[str, dict[str, str], float]]]]


class ProcessMetrics:
    """Series get a `process` label, since a sum would fall when one process starts again."""

    def __init__(self, registry: CollectorRegistry, siblings: Siblings, number: str) -> None:
        self._registry = registry
        self._siblings = siblings
        self._number = number
        siblings.answers["metrics"] = self._report

    async def exposition(self) -> bytes:
        reports = await self._siblings.ask("metrics") | {self._number: await self._report()}
        return generate_latest(Collected(lambda: _labelled(reports)))

    async def _report(self) -> _Report:
        return [
            (each.name, each.documentation, each.type, [sample[:3] for sample in each.samples])
            for each in self._registry.collect()
        ]


def _labelled(reports: dict[str, _Report]) -> Iterator[Metric]:
    metrics: dict[str, Metric] = {}
    for process, report in sorted(reports.items()):
        for name, documentation, kind, samples in report:
            metric = metrics.setdefault(name, Metric(name, documentation, kind))
            for sample, labels, value in samples:
                metric.add_sample(sample, labels | {"process": process}, value)
    yield from metrics.values()
