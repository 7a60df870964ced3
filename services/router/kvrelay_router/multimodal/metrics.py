"""The router's metrics of images and video."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvrelay.errors import RequestError

_KINDS = ("image", "video")
_STAGES = ("read", "prepare")
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class MediaMetrics:
    def __init__(self, registry: CollectorRegistry, held_bytes: Callable[[], int]) -> None:
        self.items = Counter(
            "kvrelay_media_items", "Images and videos received.", ["kind"], registry=registry
        )
        self._failures = Counter(
            "kvrelay_media_failures", "Prompts whose media failed.", ["stage"], registry=registry
        )
        self._seconds = Histogram(
            "kvrelay_media_seconds",
            "To get a prompt's files, and to make them into tensors.",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        Gauge(
            "kvrelay_media_held_bytes", "Files and tensors that requests hold.", registry=registry
        ).set_function(held_bytes)
        for kind in _KINDS:
            self.items.labels(kind)
        for stage in _STAGES:
            self._failures.labels(stage)
            self._seconds.labels(stage)

    @contextmanager
    def measure(self, stage: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except RequestError:
            self._failures.labels(stage).inc()
            raise
        self._seconds.labels(stage).observe(time.monotonic() - began)
