"""The `Cluster` over real workers. A request that loses its worker goes on with another."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from dataclasses import replace

from kvrelay.errors import Unavailable
from kvrelay.settings import RouterSettings
from kvrelay.wire import HEARTBEAT_SECONDS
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
from kvrelay_router.placement import Families, Placement
from kvrelay_router.scoring import score_on
from kvrelay_router.worker_link import WorkerLink

log = logging.getLogger(__name__)

REPLACEMENT_SECONDS = 60.0  # how long a request that has lost its worker waits for another


class Relay:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.admin = FleetAdmin(fleet, settings.host)
        self._fleet = fleet
        self._placement = Placement(settings.disaggregate)
        self._families = Families(self._placement)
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
        candidates = self._decode_workers()
        route = Route(decode_worker="")
        while True:
            with self._families.seat(request.family, candidates) as (decode, has_elder):
                weights_id = decode.description.weights_id
                attempt = Attempt(
                    request, tokens, route, decode, self._fleet, self._placement, has_elder
                )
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
            candidates = await self._after_loss(request.id, route.migrations, weights_id)

    async def score(self, request: ScoreRequest) -> Scores:
        candidates, losses = self._decode_workers(), 0
        while True:
            decode = self._placement.decode_worker(candidates)
            weights_id = decode.description.weights_id
            link = self._placement.scorer(self._fleet.ready("prefill"), decode, len(request.prompt))
            lost = link.lost
            try:
                return await score_on(link, request)
            except WorkerLost:
                losses += 1
            # The call may fail a moment before the heartbeat does, and must not go straight back.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lost.wait(), HEARTBEAT_SECONDS)
            candidates = await self._after_loss(request.id, losses, weights_id)

    async def workers(self) -> list[WorkerInfo]:
        return list(await asyncio.gather(*(link.info() for link in self._fleet.links)))

    def _decode_workers(self) -> list[WorkerLink]:
        if ready := self._fleet.ready("decode"):
            return ready
        raise Unavailable("No decode worker is ready.")

    async def _after_loss(self, request_id: str, losses: int, weights_id: str) -> list[WorkerLink]:
        """The decode workers that a request can go on with, once there is one."""
        if losses > self._max_migrations:
            raise Unavailable(
                f"The request lost its worker, and may move at most {self._max_migrations} "
                "times (--max-migrations)."
            )
        log.info("Request %r lost its worker, and will move.", request_id)
        try:
            async with asyncio.timeout(REPLACEMENT_SECONDS):
                while True:
                    ready = self._fleet.ready("decode")
                    if same := [
                        each for each in ready if each.description.weights_id == weights_id
                    ]:
                        return same
                    await self._fleet.next_change()
        except TimeoutError:
            raise Unavailable(
                f"The request lost its worker, and no other was ready in {REPLACEMENT_SECONDS:g} s."
            ) from None
