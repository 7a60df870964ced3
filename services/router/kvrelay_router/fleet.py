"""The workers that this router knows, and the record of what they are all to serve."""

import asyncio
import contextlib
import logging
import time

import grpc

from kvrelay.errors import SetupError
from kvrelay.settings import FleetSettings
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import HEARTBEAT_SECONDS, SILENCE_SECONDS, record_version
from kvrelay_router.aborts import Aborts
from kvrelay_router.discovery import Discovery, Resolver, system_resolver
from kvrelay_router.media_supply import MediaSupply
from kvrelay_router.membership import Expected, refusals
from kvrelay_router.siblings import Siblings
from kvrelay_router.turns import Turns
from kvrelay_router.worker_link import Role, State, WorkerLink

log = logging.getLogger(__name__)

DNS_SECONDS = 2.0
# A router that has just started hears its workers out: the first may lack the fleet's record.
_HEARING_SECONDS = 1.0


class Fleet:
    def __init__(
        self,
        settings: FleetSettings,
        resolver: Resolver = system_resolver,
        siblings: Siblings | None = None,
    ) -> None:
        self._discovery: dict[Role, Discovery] = {
            "prefill": Discovery(settings.prefill_workers, "--prefill-workers", resolver),
            "decode": Discovery(settings.decode_workers, "--decode-workers", resolver),
        }
        if not settings.decode_workers.replace(",", " ").split():
            raise SetupError("The router needs a decode worker: pass --decode-workers host:port.")
        self.siblings = siblings or Siblings()
        self.aborts = Aborts(self.siblings)
        self.turns = Turns()
        self.media = MediaSupply()
        self.record = pb.FleetRecord()  # the newest that it has seen
        self.members: list[WorkerLink] = []  # up and not refused, the longest-standing first
        # Of the decode workers among them; once none is left, of the last that were.
        self.decoders: list[pb.WorkerDescription] = []
        self.deserted_since: float | None = None  # when the last decode worker went
        self.links = [
            self._new_link(role, address)
            for role, discovery in self._discovery.items()
            for address in discovery.addresses()
        ]
        self._awaits_all = settings.wait_for_all_workers
        self._is_hearing = True
        self._expected = Expected()
        self._ready: dict[Role, list[WorkerLink]] = {"prefill": [], "decode": []}
        self._changed = asyncio.Event()

    @property
    def can_generate(self) -> bool:
        """Requests wait out a change of weights, so a router stays ready through one."""
        return not self._awaits_all and bool(self.ready("decode") or self.is_updating)

    @property
    def is_updating(self) -> bool:
        return not self._is_hearing and any(
            link.role == "decode" and link.state == "starting" and not link.standing.problem
            for link in self.members
        )

    def ready(self, role: Role) -> list[WorkerLink]:
        return self._ready[role]

    def is_current(self, link: WorkerLink) -> bool:
        """Whether it has tried to apply the newest record."""
        return not (self._is_behind(link) or link.standing.is_applying)

    def publish(self, record: pb.FleetRecord) -> None:
        self.record = max(self.record, record, key=record_version)
        self._review()

    async def next_change(self, seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)

    async def follow(self, expected: Expected | None = None) -> None:
        """Until cancelled."""
        self._expected = expected or Expected()
        async with asyncio.TaskGroup() as group:
            await self._discover()
            group.create_task(self._hear_out())
            attending: dict[WorkerLink, asyncio.Task[None]] = {}
            while True:
                for link in attending.keys() - self.links:
                    attending.pop(link).cancel()
                for link in self.links:
                    if link not in attending:
                        attending[link] = group.create_task(self._attend(link))
                if not any(each.can_change for each in self._discovery.values()):
                    return
                await asyncio.sleep(DNS_SECONDS)
                await self._discover()

    def _is_behind(self, link: WorkerLink) -> bool:
        return record_version(link.standing.record) < record_version(self.record)

    def _new_link(self, role: Role, address: str) -> WorkerLink:
        return WorkerLink(role, address, self._review, self.aborts.hear, self.media)

    async def _discover(self) -> None:
        """A pod leaves DNS before it has drained, so a link is kept while its worker answers."""
        await asyncio.gather(*(each.refresh() for each in self._discovery.values()))
        known = {(link.role, link.address): link for link in self.links}
        found = [
            known.get((role, address)) or self._new_link(role, address)
            for role, discovery in self._discovery.items()
            for address in discovery.addresses()
        ]
        self.links = list(dict.fromkeys([*found, *(link for link in self.links if link.up_since)]))
        if self._awaits_all:
            self._review()

    async def _attend(self, link: WorkerLink) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(link.follow())
            while True:
                is_behind = self._is_behind(link)
                if is_behind and link in self.members:
                    with contextlib.suppress(grpc.aio.AioRpcError):
                        request = pb.AdoptRequest(record=self.record)
                        await link.control.Adopt(request, timeout=SILENCE_SECONDS)
                await self.next_change(HEARTBEAT_SECONDS if is_behind else None)

    async def _hear_out(self) -> None:
        while not self.members:
            await self.next_change()
        await asyncio.sleep(_HEARING_SECONDS)
        self._is_hearing = False
        self._review()

    def _review(self) -> None:
        up = sorted(
            (link for link in self.links if link.up_since), key=lambda link: link.up_since or 0
        )
        self._is_hearing &= len(up) < len(self.links)
        refused = refusals(up, self._expected, self.record)
        self.members = [link for link in up if link not in refused]
        # Until the first change, the flags of the longest-standing decode worker are the record.
        records = [link.standing.record for link in self.members if link.role == "decode"]
        records += [self.record, *(link.standing.record for link in self.members)]
        self.record = max(records, key=record_version)

        if decoders := [link.description for link in self.members if link.role == "decode"]:
            self.decoders, self.deserted_since = decoders, None
        else:
            self.deserted_since = self.deserted_since or time.monotonic()
        for link in up:
            if link in refused:
                _set_state(link, "down", f"refused: {refused[link]}")
            else:
                _set_state(link, self._state_of(link), "")
        for role in self._ready:
            self._ready[role] = [x for x in self.links if x.role == role and x.state == "ready"]
        if self._ready["decode"] and all(x.state == "ready" or x in refused for x in self.links):
            self._awaits_all = False
        for link in self.members:
            if link.state == "draining":
                link.stream.invite_to_leave()
        self._changed.set()
        self._changed = asyncio.Event()

    def _state_of(self, link: WorkerLink) -> State:
        standing = link.standing
        if standing.is_draining:
            return "draining"
        if standing.has_stale_weights or standing.record.weights.id != self.record.weights.id:
            return "starting"
        # One that is serving goes on while it loads an adapter.
        has_joined = link.state == "ready" or (self.is_current(link) and not self._is_hearing)
        return "ready" if has_joined else "starting"


def _set_state(link: WorkerLink, state: State, reason: str) -> None:
    if (state, reason) == (link.state, link.reason):
        return
    link.state, link.reason = state, reason
    if reason:
        log.warning("%s at %s is %s.", link.description.id, link.address, reason)
    else:
        log.info("%s at %s is %s.", link.description.id, link.address, state)
