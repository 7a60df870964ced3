"""The `Cluster` over real workers. A request that loses its worker goes on with another."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from dataclasses import replace

from kvrelay.errors import Unavailable
from kvrelay.settings import RouterSettings
from kvrelay_router.admin import FleetAdmin
from kvrelay_router.attempt import Attempt, WorkerLost
from kvrelay_router.cluster import (
    Limits,
    Route,
    ScoreRequest,
    Scores,
    TokenRequest,
    TokenUpdate,
    WorkerInfo,
)
from kvrelay_router.fleet import Fleet
from kvrelay_router.placement import Placement
from kvrelay_router.worker_link import WorkerLink

log = logging.getLogger(__name__)

REPLACEMENT_SECONDS = 60.0  # how long a request that has lost its worker waits for another


class Relay:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.admin = FleetAdmin(fleet, settings.host)
        self._fleet = fleet
        self._placement = Placement(settings.disaggregate)
        self._max_migrations = settings.max_migrations

    @property
    def is_ready(self) -> bool:
        return self._fleet.can_generate

    def limits(self) -> Limits:
        workers = [link.description for link in self._decode_workers()]
        return Limits(
            vocab_size=min(worker.vocab_size for worker in workers),
            context_length=min(worker.context_length for worker in workers),
            pool_tokens=min(worker.pool_tokens for worker in workers),
        )

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenUpdate, None]:
        tokens = list(request.prompt)
        decode = self._placement.decode_worker(self._decode_workers())
        weights_id = decode.description.weights_id
        route = Route(decode.description.id)
        while True:
            attempt = Attempt(request, tokens, route, decode, self._fleet, self._placement)
            try:
                while True:
                    update = await attempt.next_update()
                    yield update
                    if update.finish:
                        return
            except WorkerLost:
                route = replace(attempt.route, migrations=route.migrations + 1)
            finally:
                attempt.close()
            if route.migrations > self._max_migrations:
                raise Unavailable(
                    f"The request lost its worker, and may move at most {self._max_migrations} "
                    "times (--max-migrations)."
                )
            log.info("Request %r lost %s, and will move.", request.id, route.decode_worker)
            decode = await self._replacement(weights_id)

    async def score(self, request: ScoreRequest) -> Scores:
        raise Unavailable("No worker scores prompts.")

    async def workers(self) -> list[WorkerInfo]:
        return list(await asyncio.gather(*(link.info() for link in self._fleet.links)))

    def _decode_workers(self) -> list[WorkerLink]:
        if ready := self._fleet.ready("decode"):
            return ready
        raise Unavailable("No decode worker is ready.")

    async def _replacement(self, weights_id: str) -> WorkerLink:
        try:
            async with asyncio.timeout(REPLACEMENT_SECONDS):
                while True:
                    ready = self._fleet.ready("decode")
                    if same := [
                        each for each in ready if each.description.weights_id == weights_id
                    ]:
                        return self._placement.decode_worker(same)
                    await self._fleet.next_change()
        except TimeoutError:
            raise Unavailable(
                f"The request lost its worker, and no other was ready in {REPLACEMENT_SECONDS:g} s."
            ) from None
