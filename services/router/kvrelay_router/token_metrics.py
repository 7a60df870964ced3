"""A counter and a histogram that are cheap enough to move for every token.

They take no lock, so only the event loop may touch them. Their series are those of
prometheus_client's own.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.registry import Collector


class LoopCounter(Collector):
    def __init__(self, name: str, description: str) -> None:
        self._reported = Counter(name, description, registry=None)
        self._unreported = 0

    def inc(self, amount: int = 1) -> None:
        self._unreported += amount

    def collect(self) -> Iterator[Metric]:
        self._reported.inc(self._unreported)
        self._unreported = 0
        yield from self._reported.collect()


class LoopHistogram(Collector):
    def __init__(self, name: str, description: str, buckets: Sequence[float]) -> None:
        self._empty = Histogram(name, description, buckets=buckets, registry=None)
        self._bounds = [float(bound) for bound in buckets]
        self._counts = [0] * (len(buckets) + 1)  # the last is of what exceeds every bound
        self._sum = 0.0

    def observe(self, amount: float) -> None:
        self._counts[bisect_left(self._bounds, amount)] += 1
        self._sum += amount

    def collect(self) -> Iterator[Metric]:
        (metric,) = self._empty.collect()
        values = {
            f"{metric.name}_bucket": accumulate(self._counts),
            f"{metric.name}_count": iter([sum(self._counts)]),
            f"{metric.name}_sum": iter([self._sum]),
        }
        metric.samples = [
            each._replace(value=next(values[each.name])) if each.name in values else each
            for each in metric.samples
        ]
        yield metric
