"""Which workers can run a request: those with its weights and its adapter."""

import asyncio
import math
import time

from kvrelay.errors import NotFound, Overloaded, Superseded, Unavailable
from kvrelay.telemetry.spans import Span, current_span
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import HEARTBEAT_SECONDS, encode_layout
from kvrelay_router.cluster import Binding, Terms
from kvrelay_router.fleet import Fleet
from kvrelay_router.known_pages import PromptNames
from kvrelay_router.worker_link import Role, WorkerLink

REPLACEMENT_SECONDS = 60.0  # how long a request waits for a worker that can run it
MAX_WAITING_FOR_A_WORKER = 4096


class Claim:
    """A request follows the fleet's record until it has a result. Then it is `bound` for good."""

    def __init__(
        self, fleet: Fleet, terms: Terms, cache_salt: str, most_losses: float = math.inf
    ) -> None:
        self.cache_salt = cache_salt
        self.bound = terms.binding
        self._fleet = fleet
        self._terms = terms
        self._layout = terms.media.layout if terms.media else None
        # Whatever is begun by then has half of its time left, and its work is not wasted.
        self._shed_at = (asyncio.get_running_loop().time() + terms.deadline) / 2
        self._most_losses = most_losses
        self._failed_sources: set[str] = set()

    @property
    def patience(self) -> float:
        """Seconds for which it may still wait in a queue."""
        return math.inf if self.bound else self._shed_at - asyncio.get_running_loop().time()

    @property
    def may_use_prefill(self) -> bool:
        """Its prompt may be what kills them."""
        return len(self._failed_sources) <= self._most_losses

    def note_failed_source(self, worker_id: str) -> None:
        self._failed_sources.add(worker_id)

    @property
    def adapter_id(self) -> str:
        if self.bound:
            return self.bound.adapter_id
        if not (name := self._terms.adapter):
            return ""
        if name not in self._fleet.record.adapters:
            raise NotFound(f"The adapter {name[:200]!r} is not loaded.", "model")
        return self._fleet.record.adapters[name].id

    def names(self, tokens: list[int]) -> PromptNames:
        embeds = self._terms.input_embeds
        return PromptNames(tokens, self.cache_salt, self.adapter_id, embeds, self._layout)

    def binding_on(self, link: WorkerLink) -> Binding:
        version = self._fleet.record.weights.version or Binding().weight_version
        return self.bound or Binding(link.description.weights_id, self.adapter_id, version)

    def run_terms(self, binding: Binding, span: Span | None = None) -> pb.RunTerms:
        span, patience = span or current_span(), self.patience
        return pb.RunTerms(
            weights_id=binding.weights_id,
            adapter_id=binding.adapter_id,
            input_embeds=self._terms.input_embeds,
            priority=self._terms.priority,
            request_id=span.request_id,
            trace_context=span.carrier(),
            most_queue_seconds=0 if math.isinf(patience) else max(patience, 1e-3),
            media=encode_layout(self._layout) if self._layout else None,
        )

    def workers(self, role: Role) -> list[WorkerLink]:
        """Those that can take it now."""
        links = self._fleet.ready(role)
        if self.bound:
            if role == "decode":  # even one that is about to swap its weights
                links = [x for x in self._fleet.members if x.role == role and x.state != "draining"]
            links = [x for x in links if x.description.weights_id == self.bound.weights_id]
        if adapter_id := self.adapter_id:
            links = [link for link in links if adapter_id in link.standing.adapters]
        return links

    def check_hope(self) -> None:
        """For when no worker can take it: raises `Unavailable` if none ever will."""
        record, adapter_id = self._fleet.record, self.adapter_id
        if self.bound and record.weights.id not in ("", self.bound.weights_id):
            raise Superseded("The weights were updated, and no worker has the request's any more.")
        if adapter_id and all(each.id != adapter_id for each in record.adapters.values()):
            raise Superseded("The request's adapter was unloaded, and no worker has it any more.")
        ready = self._fleet.ready("decode")
        if adapter_id and ready and all(link.standing.problem for link in ready):
            raise Unavailable(ready[0].standing.problem)


class Lobby:
    """Where requests wait while workers restart or change their weights."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.waiting = 0

    def check_not_deserted(self) -> None:
        since = self._fleet.deserted_since
        if not self._fleet.decoders or (since and time.monotonic() - since > REPLACEMENT_SECONDS):
            raise Unavailable("No decode worker is ready.")

    async def decode_workers(self, claim: Claim) -> list[WorkerLink]:
        if links := claim.workers("decode"):
            return links
        if self.waiting >= MAX_WAITING_FOR_A_WORKER and not claim.bound:
            raise Overloaded("Too many requests are waiting for a decode worker.")
        self.waiting += 1
        try:
            return await self._wait(claim)
        finally:
            self.waiting -= 1

    async def _wait(self, claim: Claim) -> list[WorkerLink]:
        since = time.monotonic()
        while not (links := claim.workers("decode")):
            self.check_not_deserted()
            claim.check_hope()
            if self._fleet.is_updating:  # then the request's own time limit is the bound
                since = time.monotonic()
            elif time.monotonic() - since > REPLACEMENT_SECONDS:
                which = "with the request's weights and adapter " if claim.bound else ""
                raise Unavailable(f"No worker {which}was ready in {REPLACEMENT_SECONDS:g} s.")
            await self._fleet.next_change(HEARTBEAT_SECONDS)
        return links
