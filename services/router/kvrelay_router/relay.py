"""The `Cluster` over real workers. A request that loses its worker goes on with another."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from kvrelay.errors import Overloaded, Unavailable
from kvrelay.media.prompt import Media
from kvrelay.settings import RouterSettings
from kvrelay.telemetry.spans import spanned
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import HEARTBEAT_SECONDS
from kvrelay_router.admin import FleetAdmin
from kvrelay_router.attempt import Attempt, WorkerLeaving, WorkerLost
from kvrelay_router.claim import Claim, Lobby
from kvrelay_router.cluster import (
    AbortOrder,
    Catalogue,
    Limits,
    Pooled,
    PoolRequest,
    Route,
    ScoreRequest,
    Scores,
    TokenRequest,
    TokenUpdate,
    WorkerInfo,
)
from kvrelay_router.fleet import Fleet
from kvrelay_router.media_lead import with_lead, without_lead
from kvrelay_router.placement import Families, Placement
from kvrelay_router.room import in_time, shared_limits, with_room
from kvrelay_router.scoring import pool_on, score_on
from kvrelay_router.worker_link import WorkerLink

log = logging.getLogger(__name__)

_NEWS_SECONDS = 0.1

Request = TypeVar("Request", ScoreRequest, PoolRequest)
Result = TypeVar("Result", Scores, Pooled)


class Relay:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.admin = FleetAdmin(fleet)
        self._fleet = fleet
        self.lobby = Lobby(fleet)
        self._placement = Placement(settings.disaggregate, settings.routing_policy)
        self._families = Families(self._placement)
        self._max_migrations = settings.max_migrations
        self._limits: tuple[list[pb.WorkerDescription], Limits] | None = None

    @property
    def is_ready(self) -> bool:
        return self._fleet.can_generate

    def limits(self) -> Limits:
        self.lobby.check_not_deserted()
        workers = self._fleet.decoders  # a new list at each change
        if self._limits is None or self._limits[0] is not workers:
            self._limits = workers, shared_limits(workers)
        return self._limits[1]

    def catalogue(self) -> Catalogue:
        record = self._fleet.record
        adapters = {name: source.path for name, source in sorted(record.adapters.items())}
        version = record.weights.version or Catalogue().weight_version
        return Catalogue(record.weights.path, version, adapters)

    def check_room(self, priority: int) -> None:
        ready = self._fleet.ready("decode")
        if ready and not any(with_room(ready, priority)):
            raise Overloaded("Every worker's queue is full (--max-queued-requests).")

    async def abort(self, order: AbortOrder) -> None:
        await self._fleet.aborts.spread(order, self._fleet.members)

    def on_abort(self, obey: Callable[[AbortOrder], None]) -> None:
        self._fleet.aborts.obey = obey

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenUpdate, None]:
        media = request.terms.media
        return self._generate_with(media, request) if media else self._generate(request)

    async def _generate_with(
        self, media: Media, request: TokenRequest
    ) -> AsyncGenerator[TokenUpdate, None]:
        lead = media.layout.lead
        with self._fleet.media.holding(media.tensors):
            async with aclosing(self._generate(with_lead(request, lead))) as updates:
                async for update in updates:
                    yield replace(update, route=without_lead(update.route, lead))

    async def _generate(self, request: TokenRequest) -> AsyncGenerator[TokenUpdate, None]:
        tokens, route, losses = list(request.prompt), Route(decode_worker=""), 0
        claim = Claim(self._fleet, request.terms, request.cache_salt, self._max_migrations)
        full: set[WorkerLink] = set()
        while True:
            able = await self.lobby.decode_workers(claim)
            if not (claim.bound or route.migrations or self._families.is_seated(request.family)):
                able = in_time(request, able)
            roomy = [x for x in with_room(able, request.terms.priority) if x not in full]
            names = claim.names(tokens)
            with self._families.seat(request.family, roomy or able, names) as (decode, has_elder):
                attempt = Attempt(
                    *(request, tokens, route, decode, self._fleet, self._placement, has_elder),
                    *(claim, names),
                )
                try:
                    while True:
                        update = await attempt.next_update()
                        yield update
                        if update.finish:
                            return
                except (WorkerLost, WorkerLeaving) as parting:
                    route = replace(attempt.route, migrations=route.migrations + 1)
                    if isinstance(parting, WorkerLost):
                        losses += 1
                        self._check_losses(request.id, losses)
                except Overloaded:
                    full.add(decode)
                    if full.issuperset(roomy) or claim.patience <= 0:
                        raise
                except Unavailable:  # its weights or adapters have changed, and the news is coming
                    await self._fleet.next_change(_NEWS_SECONDS)
                finally:
                    attempt.close()

    async def score(self, request: ScoreRequest) -> Scores:
        return await self._run_prompt(request, score_on)

    async def pool(self, request: PoolRequest) -> Pooled:
        return await self._run_prompt(request, pool_on)

    async def workers(self) -> list[WorkerInfo]:
        return list(await asyncio.gather(*(link.info() for link in self._fleet.links)))

    async def _run_prompt(
        self, request: Request, run: Callable[[WorkerLink, Request, pb.RunTerms], Awaitable[Result]]
    ) -> Result:
        if not (media := request.terms.media):
            return await self._place_prompt(request, run)
        lead = media.layout.lead
        with self._fleet.media.holding(media.tensors):
            return without_lead(await self._place_prompt(with_lead(request, lead), run), lead)

    async def _place_prompt(
        self, request: Request, run: Callable[[WorkerLink, Request, pb.RunTerms], Awaitable[Result]]
    ) -> Result:
        claim, losses = Claim(self._fleet, request.terms, request.cache_salt), 0
        full: set[WorkerLink] = set()
        while True:
            able = await self.lobby.decode_workers(claim)
            names, length = claim.names(request.prompt), len(request.prompt)
            decode = self._placement.decode_worker(able, names)
            prefill = [link for link in claim.workers("prefill") if link not in full]
            link = self._placement.scorer(prefill, decode, length, names)
            binding, lost = claim.binding_on(link), link.lost
            try:
                with (
                    link.load.tokens(length),
                    link.running(names),
                    spanned("attempt", request.id, worker=link.description.id) as span,
                ):
                    result = await run(link, request, claim.run_terms(binding, span))
                return replace(result, binding=binding)
            except Overloaded:
                if link is decode or claim.patience <= 0:
                    raise
                full.add(link)
            except WorkerLost:
                # The call may fail just before the heartbeat does, and must not go straight back.
                if not lost.is_set():
                    await self._fleet.next_change(HEARTBEAT_SECONDS)
            if lost.is_set():
                losses += 1
                self._check_losses(request.id, losses)

    def _check_losses(self, request_id: str, losses: int) -> None:
        if losses > self._max_migrations:
            raise Unavailable(
                f"The request lost its worker, and may move at most {self._max_migrations} "
                "times (--max-migrations)."
            )
        log.info("Request %r lost its worker, and will move.", request_id)
