"""Which workers a request runs on. No choice made here changes an answer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvrelay.v1 import worker_pb2 as pb
from kvrelay_router.worker_link import WorkerLink

# In tokens, for --disaggregate auto.
_TINY_MISS = 16  # below this, asking costs more than computing
_SHORT_MISS = 64  # decode can compute this much in one step without holding its streams up
_LONG_QUEUE = 256


@dataclass(frozen=True)
class Placement:
    disaggregate: Literal["auto", "always", "never"]

    def decode_worker(self, ready: list[WorkerLink]) -> WorkerLink:
        # Our own count is exact; the last heartbeat adds what other routers have sent.
        return min(ready, key=lambda link: (len(link.stream), _reported_load(link)))

    def pull_threshold(self, prefill_workers: list[WorkerLink], has_elder: bool) -> int:
        """How many tokens decode must lack before it asks for a source. 0: it never asks.

        An elder of its family brings the prompt's full pages, so only the last few tokens are left.
        """
        if not prefill_workers or self.disaggregate == "never":
            return 0
        if has_elder:
            return _SHORT_MISS
        return 1 if self.disaggregate == "always" else _TINY_MISS

    def scorer(self, prefill: list[WorkerLink], decode: WorkerLink, tokens: int) -> WorkerLink:
        """The worker that would compute a prompt is the one to score it."""
        usable = [
            link
            for link in prefill
            if can_exchange_pages(link, decode)
            and tokens <= min(link.description.pool_tokens, link.description.context_length)
        ]
        return _least_busy(usable) if usable and self.disaggregate != "never" else decode

    def prefill_worker(
        self, ready: list[WorkerLink], decode: WorkerLink, miss: pb.SequenceMiss
    ) -> WorkerLink | None:
        """None: the decode worker computes what it lacks."""
        usable = [
            link
            for link in ready
            if can_exchange_pages(link, decode) and link.description.id != miss.failed_worker_id
        ]
        if not usable:
            return None
        best = _least_busy(usable)
        if self.disaggregate == "auto" and miss.missing <= _SHORT_MISS:
            # Prefill may have to compute a prefix that decode already has, such as its last answer.
            extends_a_hit = miss.missing < miss.length
            if extends_a_hit or best.prefill_backlog >= _LONG_QUEUE:
                return None
        return best


class Families:
    """Keeps requests that share a prompt, such as `n` choices, on one decode worker."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._seats: dict[str, list[WorkerLink]] = {}  # a family's running requests, by worker

    @contextlib.contextmanager
    def seat(
        self, family: str | None, ready: list[WorkerLink]
    ) -> Iterator[tuple[WorkerLink, bool]]:
        """A request's worker, and whether an elder of its family is already there."""
        if family is None:
            yield self._placement.decode_worker(ready), False
            return
        seats = self._seats.setdefault(family, [])
        elders = [link for link in seats if link in ready]
        link = elders[0] if elders else self._placement.decode_worker(ready)
        seats.append(link)
        try:
            yield link, bool(elders)
        finally:
            seats.remove(link)
            if not seats:
                del self._seats[family]


def can_exchange_pages(one: WorkerLink, other: WorkerLink) -> bool:
    ours, theirs = one.description, other.description
    return (ours.weights_id, ours.page_format) == (theirs.weights_id, theirs.page_format)


def _least_busy(prefill: list[WorkerLink]) -> WorkerLink:
    return min(prefill, key=lambda link: (link.prefill_backlog, _reported_load(link)))


def _reported_load(link: WorkerLink) -> int:
    return link.status.running + link.status.waiting
