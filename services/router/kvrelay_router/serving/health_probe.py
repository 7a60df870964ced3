"""Finds out whether the model really runs, for `/health_generate`."""

import asyncio
import time

from kvrelay.core.sampling_params import SamplingParams
from kvrelay.errors import RequestError, Unavailable
from kvrelay_router.core.cluster import Cluster, first_update
from kvrelay_router.core.request_state import RequestKind, RequestState
from kvrelay_router.serving.metrics import RouterMetrics

PROBE_SECONDS = 20.0
RECENT_SECONDS = 1.0

_ID = "health-probe"


class HealthProbe:
    """Output for any request proves as much as a probe's own, so a busy cluster is healthy."""

    def __init__(self, cluster: Cluster, metrics: RouterMetrics) -> None:
        self._cluster = cluster
        self._metrics = metrics
        self._probe: asyncio.Task[str | None] | None = None

    async def check(self) -> None:
        """Simultaneous callers share one probe."""
        since = time.monotonic() - RECENT_SECONDS
        if self._metrics.latest_output > since:
            return
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._run_probe())
        fault = await asyncio.shield(self._probe)
        if fault and self._metrics.latest_output <= since:
            raise Unavailable(f"The model did not answer a probe. {fault}")

    async def _run_probe(self) -> str | None:
        """What went wrong, if anything."""
        cluster = self._cluster
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                kind = RequestKind.GENERATE if cluster.limits().generates else RequestKind.POOL
                await first_update(cluster, RequestState(kind, _ID, [0], SamplingParams(1)))
        except TimeoutError:
            return f"It had {PROBE_SECONDS:g} s."
        except RequestError as error:
            return error.message
        return None
